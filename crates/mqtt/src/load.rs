//! The standard load: devices in turn, each reporting a time and ten numbers once per simulated second, as about 150
//! bytes of JSON on `lift/{line}/{device}`.
//!
//! ```text
//! lift/l00/d00007 {"ts":1799044200000,"speed":5.25,"load":412,"temp":21.5,"wind":7.3,"voltage":398.2,…,"rssi":-71}
//! ```

use std::{f64::consts::TAU, io, net::SocketAddr, sync::LazyLock, time::Duration};

use ropeway_core::Time;
use tokio::{task::JoinSet, time::Instant};

use crate::publisher::Publisher;

pub const STANDARD_DEVICES: u32 = 10_000;

/// The stream filter that matches the load's topics.
pub const TOPIC_FILTER: &str = "lift/{line}/{device}";

const DEVICES_PER_LINE: u32 = 100;
const WAVE_STEPS: usize = 4096;

/// A sine wave between -1024 and 1024.
static WAVE: LazyLock<[i16; WAVE_STEPS]> =
    LazyLock::new(|| std::array::from_fn(|step| ((step as f64 / WAVE_STEPS as f64 * TAU).sin() * 1024.0) as i16));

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
        Generator { devices: devices.collect(), next: 0, second: 0, text: Text { bytes: [0; 256], length: 0 } }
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
    text: Text,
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

        let (wave, second, mut character) = (&*WAVE, self.second, device.character);
        // Within `middle ± swing * 3 / 2`, with a period of 4 to 70 minutes.
        let mut value = |middle: i32, swing: i32| {
            character = character.rotate_left(6);
            let step = (character >> 12).wrapping_add(second * (1 + (character & 15))) as usize % WAVE_STEPS;
            let level = (character >> 4 & 1023) as i32 - 512;
            middle + swing * (i32::from(wave[step]) + level) / 1024
        };
        let text = &mut self.text;
        text.length = 0;
        text.put(b"{\"ts\":");
        text.put(itoa::Buffer::new().format(device.first_millis + second * 1000).as_bytes());
        text.field::<0>(b",\"load\":", value(500, 250));
        text.field::<2>(b",\"speed\":", value(500, 200));
        text.field::<1>(b",\"temp\":", value(220, 80));
        text.field::<1>(b",\"wind\":", value(80, 50));
        text.field::<1>(b",\"voltage\":", value(4000, 120));
        text.field::<2>(b",\"current\":", value(4500, 1500));
        text.field::<0>(b",\"rpm\":", value(1480, 200));
        text.field::<1>(b",\"torque\":", value(7000, 1800));
        text.field::<2>(b",\"tilt\":", value(0, 300));
        text.field::<0>(b",\"rssi\":", value(-70, 14));
        text.put(b"}");
        Message { topic: &device.topic, payload: &text.bytes[..text.length] }
    }
}

/// Formats several times faster than `write!`, which would make the generator the bottleneck.
#[derive(Debug)]
struct Text {
    bytes: [u8; 256],
    length: usize,
}

impl Text {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    /// Writes `scaled`, which has at most four digits, with a point before its last `DECIMALS`.
    #[inline(always)]
    fn field<const DECIMALS: usize>(&mut self, key: &[u8], scaled: i32) {
        self.put(key);
        self.bytes[self.length] = b'-';
        self.length += usize::from(scaled < 0);
        let number = scaled.unsigned_abs();
        let digits = [number / 1000, number / 100 % 10, number / 10 % 10, number % 10].map(|digit| digit as u8);
        let zeros = (u32::from_le_bytes(digits).trailing_zeros() as usize / 8).min(3 - DECIMALS);
        let digits = digits.map(|digit| b'0' + digit);
        // A copy of fixed size is far cheaper; what it writes beyond the whole part is overwritten.
        self.put(&(u32::from_le_bytes(digits) >> (8 * zeros)).to_le_bytes());
        self.length -= zeros + DECIMALS;
        if DECIMALS > 0 {
            self.put(b".");
            self.put(&digits[4 - DECIMALS..]);
        }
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

    #[test]
    fn numbers_are_written_as_the_standard_library_writes_them() {
        for scaled in -9999..=9999 {
            let mut text = Text { bytes: [0; 256], length: 0 };
            text.field::<0>(b"", scaled);
            text.field::<1>(b" ", scaled);
            text.field::<2>(b" ", scaled);
            let expected = format!("{scaled} {:.1} {:.2}", f64::from(scaled) / 10.0, f64::from(scaled) / 100.0);
            assert_eq!(str::from_utf8(&text.bytes[..text.length]).unwrap(), expected);
        }
    }
}
