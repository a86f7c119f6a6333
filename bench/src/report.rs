//! Results as a Markdown table, each figure beside its target.

/// Prints rows as they come, since a run takes minutes.
pub struct Table;

impl Table {
    pub fn start(title: &str, columns: &[&str]) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        println!("\n{title}, on {cores} cores\n");
        println!("| {} |", columns.join(" | "));
        println!("|{}", "---|".repeat(columns.len()));
        Self
    }

    pub fn row(&self, cells: &[String]) {
        println!("| {} |", cells.join(" | "));
    }
}

pub fn rate(per_second: f64) -> String {
    if per_second >= 1e6 { format!("{:.2}M/s", per_second / 1e6) } else { format!("{:.1}k/s", per_second / 1e3) }
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}
