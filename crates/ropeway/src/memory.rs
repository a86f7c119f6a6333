//! How much memory the process may have and has, as Linux tells it.

use std::{fs, path::Path};

/// The machine's memory, or the lowest limit of our cgroup and those above it.
pub fn allowed_bytes() -> Option<u64> {
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(Path::new("/sys/fs/cgroup"), &cgroups).into_iter().chain(figure("/proc/meminfo", "MemTotal:")).min()
}

/// Everything allocated, by us or by a client library. Mapped files are left out, since the kernel can drop them.
pub fn used_bytes() -> Option<u64> {
    figure("/proc/self/status", "RssAnon:")
}

fn figure(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let kibibytes = text.lines().find_map(|line| line.strip_prefix(label))?.trim().strip_suffix(" kB")?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

/// `cgroups` has a line `ID:CONTROLLERS:PATH` for each hierarchy; version 2 names no controller.
fn cgroup_limit(root: &Path, cgroups: &str) -> Option<u64> {
    let limit_in = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse::<u64>().ok();
        Path::new(path).ancestors().filter_map(read).min()
    };
    cgroups.lines().filter_map(limit_in).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_up_the_tree_counts_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("site/memory.max", "2000\n"),
            ("site/ropeway/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "3000\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        assert_eq!(cgroup_limit(root.path(), "0::/site/ropeway\n"), Some(2000));
        // A container sees its own group at the root, under the host's name for it.
        assert_eq!(cgroup_limit(root.path(), "5:cpu:/site\n4:memory:/docker/1\n0::/\n"), Some(3000));
        assert_eq!(cgroup_limit(root.path(), "0::/\n"), None);
    }
}
