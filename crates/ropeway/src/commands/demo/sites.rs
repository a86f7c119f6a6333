//! What the simulated sites publish. `streams.toml` decodes it.

use std::f64::consts::TAU;

use ropeway_core::Time;
use serde_json::{Value, json};

const CABINS: u32 = 120;
const LOOP_METRES: f64 = 4800.0;
const ROPE_SPEED: f64 = 5.5;
const INVERTERS: u32 = 24;
const MACHINES: [&str; 4] = ["level1.fan1", "level1.pump1", "level2.fan2", "level2.hoist"];

/// One second of every site, as topics and payloads.
pub fn messages(now: Time) -> Vec<(String, String)> {
    let now = Time::from_millis(now.millis());
    let cableway = [("lift/north/all/state".to_owned(), cableway(now))];
    let solar = (1..=INVERTERS).map(|number| (format!("solar/ridge/inv{number:02}"), inverter(now, number)));
    let mine = [("mine/gateway".to_owned(), mine(now))];
    cableway.into_iter().chain(solar).chain(mine).map(|(topic, payload)| (topic, payload.to_string())).collect()
}

/// A message cut short on a bad link, so that there is a dead letter to look at.
pub fn broken_message() -> (String, String) {
    ("solar/ridge/inv07".to_owned(), r#"{"dc":{"voltage":612.4,"curr"#.to_owned())
}

fn cableway(now: Time) -> Value {
    let cabins = (1..=CABINS).map(|id| {
        let travelled = seconds(now) * ROPE_SPEED + f64::from(id) * LOOP_METRES / f64::from(CABINS);
        let position = travelled % LOOP_METRES;
        let in_station = position % (LOOP_METRES / 2.0) < 60.0;
        let trip = (travelled / (LOOP_METRES / 2.0)) as u64;
        json!({
            "id": id,
            "position_m": tenths(position),
            "door": if in_station { "open" } else { "locked" },
            "load_kg": 75 * fastrand::Rng::with_seed(trip << 8 | u64::from(id)).u32(..=8),
            "swing_deg": tenths(3.0 * wave(now, 7.0, id)),
        })
    });
    let wind = tenths(6.0 + 3.0 * wave(now, 90.0, 0));
    json!({ "ts": now.millis(), "speed": ROPE_SPEED, "wind": wind, "cabins": Value::from_iter(cabins) })
}

fn inverter(now: Time, number: u32) -> Value {
    let sun = 0.75 + 0.2 * wave(now, 120.0, number);
    let (voltage, current) = (600.0 + 20.0 * sun, 80.0 * sun);
    json!({
        "measured": now.to_string(),
        "dc": { "voltage": tenths(voltage), "current": tenths(current) },
        "ac": { "power_kw": tenths(voltage * current * 0.98 / 1000.0) },
        "temperature": tenths(30.0 + 25.0 * sun),
    })
}

fn mine(now: Time) -> Value {
    let tags = MACHINES.iter().zip(0..).flat_map(|(machine, number)| {
        [("current", 140.0), ("bearing_temperature", 62.0), ("vibration", 4.0)].map(|(tag, usual)| {
            let value = tenths(usual * (1.0 + 0.1 * wave(now, 45.0, number)));
            json!({ "id": format!("{machine}.{tag}"), "v": value, "q": true, "t": now.millis() })
        })
    });
    json!({ "values": Value::from_iter(tags) })
}

/// From -1 to 1, with a little noise.
fn wave(now: Time, period_seconds: f64, phase: u32) -> f64 {
    0.9 * (seconds(now) / period_seconds * TAU + f64::from(phase)).sin() + 0.2 * (fastrand::f64() - 0.5)
}

fn seconds(now: Time) -> f64 {
    now.millis() as f64 / 1000.0
}

fn tenths(value: f64) -> f64 {
    // Adding zero turns -0.0 into 0.0.
    (value * 10.0).round() / 10.0 + 0.0
}
