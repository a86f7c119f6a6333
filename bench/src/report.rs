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

/// A table with one figure in each row.
pub struct Report(Table);

impl Report {
    pub fn start(title: &str) -> Self {
        Self(Table::start(title, &["Case", "Figure", "Target", "Result"]))
    }

    pub fn figure(&self, title: &str, figure: String) {
        self.0.row(&[title.into(), figure, String::new(), String::new()]);
    }

    pub fn ratio(&self, title: &str, ours: f64, other: Option<f64>, target: f64) {
        if let Some(ratio) = other.map(|other| ours / other) {
            self.judged(title, format!("{ratio:.2}×"), format!("{target}×"), ratio >= target);
        }
    }

    pub fn judged(&self, title: &str, figure: String, target: String, is_met: bool) {
        self.0.row(&[title.into(), figure, target, verdict(is_met).into()]);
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
