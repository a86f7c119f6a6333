//! Which partition a topic belongs to. Part of the format: a change would reorder topics across an upgrade.

pub const PARTITIONS: usize = 32;

pub type PerPartition<T> = [T; PARTITIONS];

#[inline]
pub fn partition_of(topic: &[u8]) -> usize {
    let hash = match sparkplug_node(topic) {
        Some((group, node)) => absorb(absorb(0, group), node),
        None => absorb(0, topic),
    };
    (mix(hash) >> (u64::BITS - PARTITIONS.ilog2())) as usize
}

/// A node's births define the aliases that its data and its devices' data use, so they must stay in order.
#[inline]
fn sparkplug_node(topic: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut levels = topic.strip_prefix(b"spBv1.0/")?.split(|&byte| byte == b'/');
    Some((levels.next()?, levels.nth(1)?))
}

#[inline]
fn absorb(hash: u64, bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let hash = words.iter().fold(hash, |hash, word| mix(hash ^ u64::from_le_bytes(*word)));
    mix(hash ^ rest.iter().fold(1, |word, &byte| word << 8 | u64::from(byte)))
}

#[inline]
fn mix(value: u64) -> u64 {
    let product = value.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    product ^ product >> 32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_never_changes() {
        let topics = ["", "a", "lift/a/g7", "plant/line-12/cabin/0042/state", "spBv1.0/g/NDATA/n", "spBv1.0/STATE/h"];
        assert_eq!(topics.map(|topic| partition_of(topic.as_bytes())), [21, 14, 4, 2, 4, 23]);
    }

    #[test]
    fn similar_topics_spread_evenly() {
        for pattern in ["#", "lift/a/g#", "site/#/telemetry", "spBv1.0/plant/NDATA/node#"] {
            let mut counts = [0; PARTITIONS];
            (0..10_000).for_each(|n| counts[partition_of(pattern.replace('#', &n.to_string()).as_bytes())] += 1);
            assert!(counts.iter().all(|count| (240..390).contains(count)), "{pattern}: {counts:?}");
        }
    }

    #[test]
    fn a_sparkplug_node_and_its_devices_share_a_partition() {
        for node in 0..100 {
            let of = |kind, device| partition_of(format!("spBv1.0/mine/{kind}/edge{node}{device}").as_bytes());
            assert_eq!([of("NDATA", ""), of("DBIRTH", "/pump"), of("DDATA", "/fan")], [of("NBIRTH", ""); 3]);
        }
    }
}
