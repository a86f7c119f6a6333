//! The standard load: devices in turn, each reporting a time and ten numbers once per simulated second, as about 150
//! bytes of JSON on `lift/{line}/{device}`.
//!
//! ```text
//! lift/l00/d00007 {"ts":1799044200000,"load":412,"speed":5.25,"temp":21.5,"wind":7.3,"voltage":398.2,…,"rssi":-71}
//! ```

use std::{array, f64::consts::TAU, io, net::SocketAddr, sync::LazyLock, time::Duration};

use ropeway_core::Time;
use tokio::{task::JoinSet, time::Instant};

use crate::publisher::Publisher;

pub const STANDARD_DEVICES: u32 = 10_000;

/// The stream filter that matches the load's topics.
pub const TOPIC_FILTER: &str = "lift/{line}/{device}";

const DEVICES_PER_LINE: u32 = 100;

/// Each value's name, range and number of decimals.
const FIELDS: [(&str, f64, f64, usize); 10] = [
    ("load", 125.0, 875.0, 0),
    ("speed", 2.0, 8.0, 2),
    ("temp", 10.0, 34.0, 1),
    ("wind", 0.5, 15.5, 1),
    ("voltage", 382.0, 418.0, 1),
    ("current", 22.5, 67.5, 2),
    ("rpm", 1180.0, 1780.0, 0),
    ("torque", 430.0, 970.0, 1),
    ("tilt", -4.5, 4.5, 2),
    ("rssi", -91.0, -49.0, 0),
];

/// A value's range has this many levels: two thirds for a sine wave, the rest for the device's own offset.
const WAVE_LEVELS: usize = 1024;
const OFFSET_LEVELS: usize = 512;
const WAVE_STEPS: usize = 4096;

static WAVE: LazyLock<[u16; WAVE_STEPS]> = LazyLock::new(|| {
    array::from_fn(|step| (((step as f64 / WAVE_STEPS as f64 * TAU).sin() + 1.0) * WAVE_LEVELS as f64 / 2.0) as u16)
});

/// `,"name":value` for each field and level. Formatting numbers would make the generator the bottleneck.
static TEXTS: LazyLock<[Vec<Text>; FIELDS.len()]> = LazyLock::new(|| {
    const LEVELS: usize = WAVE_LEVELS + OFFSET_LEVELS;
    FIELDS.map(|(name, low, high, decimals)| {
        let value = |level| (low + (high - low) * level as f64 / LEVELS as f64) * 10_f64.powi(decimals as i32);
        // Through an integer, so that nothing is written as -0.00.
        let rounded = |level| value(level).round() as i64 as f64 / 10_f64.powi(decimals as i32);
        (0..LEVELS).map(|level| Text::new(&format!(",\"{name}\":{:.decimals$}", rounded(level)))).collect()
    })
});

/// A device's messages depend only on these, however the devices are shared out.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub devices: u32,
    /// The time of the first reading.
    pub start: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub topic: &'a str,
    pub payload: &'a [u8],
}

impl Load {
    /// Starts far enough back that none of the first `messages` is dated in the future.
    pub fn ending_now(devices: u32, messages: u64) -> Self {
        let seconds = messages.div_ceil(devices.max(1).into());
        Self { devices, start: Time::now().minus(Duration::from_secs(seconds)) }
    }

    /// Every device in turn.
    pub fn generator(self) -> Generator {
        self.share(0, 1)
    }

    /// The devices of one of `clients` connections. Panics unless `client` is below both that and the device count.
    pub fn share(self, client: u32, clients: u32) -> Generator {
        assert!(client < clients && client < self.devices, "client {client} of {clients} has no device");
        let devices = (client..self.devices).step_by(clients as usize).map(|number| Device {
            topic: format!("lift/l{:02}/d{number:05}", number / DEVICES_PER_LINE).into(),
            first_millis: (self.start.millis() + i64::from(number) * 1000 / i64::from(self.devices)).max(0) as u64,
            character: scramble(number),
        });
        Generator { devices: devices.collect(), next: 0, second: 0, payload: [0; 256] }
    }

    /// How many of the load's first `messages` belong to [`Load::share`].
    pub fn share_of(self, messages: u64, client: u32, clients: u32) -> u64 {
        let among = |devices: u64| devices.saturating_sub(client.into()).div_ceil(clients.into());
        let devices = u64::from(self.devices);
        messages / devices * among(devices) + among(messages % devices)
    }

    /// Publishes the first `messages` flat out over `clients` connections, or one per device if that is fewer. Returns
    /// the time from the first publish to the last acknowledgement.
    pub async fn publish(self, address: SocketAddr, clients: u32, window: u16, messages: u64) -> io::Result<Duration> {
        let clients = clients.min(self.devices);
        let mut connected = Vec::new();
        for client in 0..clients {
            let publisher =
                Publisher::connect(address, &format!("load-{}-{client}", std::process::id()), window).await?;
            connected.push((publisher, self.share(client, clients), self.share_of(messages, client, clients)));
        }
        let started = Instant::now();
        let mut tasks = JoinSet::new();
        for (mut publisher, mut generator, messages) in connected {
            tasks.spawn(async move {
                for _ in 0..messages {
                    let Message { topic, payload } = generator.next_message();
                    publisher.publish(topic, payload).await?;
                }
                publisher.close().await
            });
        }
        while let Some(outcome) = tasks.join_next().await {
            outcome??;
        }
        Ok(started.elapsed())
    }
}

/// An endless run of messages.
#[derive(Debug)]
pub struct Generator {
    devices: Vec<Device>,
    next: usize,
    second: u64,
    payload: [u8; 256],
}

#[derive(Debug)]
struct Device {
    topic: Box<str>,
    first_millis: u64,
    /// Random bits that set each value's level, phase and pace.
    character: u64,
}

impl Generator {
    pub fn next_message(&mut self) -> Message<'_> {
        if self.next == self.devices.len() {
            (self.next, self.second) = (0, self.second + 1);
        }
        let device = &self.devices[self.next];
        self.next += 1;

        const START: &[u8] = b"{\"ts\":";
        let mut millis = itoa::Buffer::new();
        let millis = millis.format(device.first_millis + self.second * 1000).as_bytes();
        let mut length = START.len() + millis.len();
        self.payload[..START.len()].copy_from_slice(START);
        self.payload[START.len()..length].copy_from_slice(millis);

        let (wave, mut character) = (&*WAVE, device.character);
        for texts in &*TEXTS {
            character = character.rotate_left(6);
            // A period of 4 to 68 minutes.
            let step = (character >> 13).wrapping_add(self.second * (1 + character % 16)) as usize % WAVE_STEPS;
            let text = &texts[usize::from(wave[step]) + (character >> 4) as usize % OFFSET_LEVELS];
            self.payload[length..][..text.padded.len()].copy_from_slice(&text.padded);
            length += usize::from(text.length);
        }
        self.payload[length] = b'}';
        Message { topic: &device.topic, payload: &self.payload[..=length] }
    }
}

/// Padded, because a copy of fixed size is far cheaper.
struct Text {
    padded: [u8; 16],
    length: u8,
}

impl Text {
    fn new(text: &str) -> Self {
        let mut padded = [0; 16];
        padded[..text.len()].copy_from_slice(text.as_bytes());
        Self { padded, length: text.len() as u8 }
    }
}

fn scramble(number: u32) -> u64 {
    let mixed = (u64::from(number) + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9)
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use serde_json::{Map, Value};

    use super::*;

    const START_MILLIS: i64 = 1_799_044_200_000;

    fn by_topic(mut generator: Generator, messages: u64) -> BTreeMap<String, Vec<Vec<u8>>> {
        let mut payloads = BTreeMap::<_, Vec<_>>::new();
        for _ in 0..messages {
            let Message { topic, payload } = generator.next_message();
            payloads.entry(topic.to_owned()).or_default().push(payload.to_vec());
        }
        payloads
    }

    #[test]
    fn each_device_reports_its_own_ten_smooth_numbers_once_a_second() {
        let load = Load { devices: 120, start: Time::from_millis(START_MILLIS) };
        let devices = by_topic(load.generator(), 120 * 60);
        assert_eq!(devices.keys().last().unwrap(), "lift/l01/d00119");
        let mut distinct = BTreeSet::new();
        for payloads in devices.values() {
            assert!(payloads.iter().all(|payload| (140..=155).contains(&payload.len())));
            let readings: Vec<Map<String, Value>> =
                payloads.iter().map(|payload| serde_json::from_slice(payload).unwrap()).collect();
            assert!((0..1000).contains(&(readings[0]["ts"].as_i64().unwrap() - START_MILLIS)));
            for pair in readings.windows(2) {
                let change = |name: &str| pair[1][name].as_f64().unwrap() - pair[0][name].as_f64().unwrap();
                assert_eq!((pair[0].len(), change("ts")), (11, 1000.0));
                assert!(pair[0].keys().all(|name| name == "ts" || change(name).abs() < 8.0), "{pair:?}");
                assert!(pair[0]["rpm"].is_i64() && pair[0]["speed"].is_f64());
            }
            distinct.extend(payloads.iter().map(|payload| payload[br#"{"ts":1799044200000"#.len()..].to_vec()));
        }
        assert_eq!(distinct.len(), 120 * 60);
    }

    #[test]
    fn shares_add_up_to_the_whole_load() {
        let load = Load { devices: 10, start: Time::from_millis(START_MILLIS) };
        let shares = (0..4).flat_map(|client| by_topic(load.share(client, 4), load.share_of(107, client, 4)));
        assert_eq!(shares.collect::<BTreeMap<_, _>>(), by_topic(load.generator(), 107));
    }
}
