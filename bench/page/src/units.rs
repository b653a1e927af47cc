//! Numbers as people read them.

/// Three significant digits, and every digit before the point.
pub fn number(value: f64) -> String {
    let decimals = [99.95, 9.995, 0.9995, 0.09995].iter().take_while(|&&least| value.abs() < least).count();
    if value == 0.0 { "0".into() } else { format!("{value:.decimals$}") }
}

/// With commas between the thousands.
pub fn count(value: u64) -> String {
    match value / 1000 {
        0 => value.to_string(),
        thousands => format!("{},{:03}", count(thousands), value % 1000),
    }
}

/// A count and its noun: `1 packet`, `2,048 packets`.
pub fn counted(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(value), if value == 1 { "" } else { "s" })
}

/// In the largest of `units`, each a thousand times the one before, that leaves a digit before the point.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.abs() >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let digits = if unit == 0 && value.fract() == 0.0 { value.to_string() } else { number(value) };
    format!("{digits} {}", units[unit])
}

/// From nanoseconds: `850 ns`, `8.90 µs`.
pub fn time(ns: f64) -> String {
    scaled(ns, &["ns", "µs", "ms", "s"])
}

/// An amount of data, rounded: `20.3 kB`.
pub fn bytes(value: u64) -> String {
    scaled(value as f64, &["B", "kB", "MB", "GB", "TB"])
}

/// A message's size, exactly: `1500 B`, `64 KiB`.
pub fn size(value: u64) -> String {
    let is_exact = |&(shift, _): &(u32, &str)| value != 0 && value.trailing_zeros() >= shift;
    let (shift, unit) =
        [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(is_exact).unwrap_or((0, "B"));
    format!("{} {unit}", value >> shift)
}

/// From gigabits per second: `12.5 Gbit/s`, `830 Mbit/s`.
pub fn bit_rate(gbit_per_s: f64) -> String {
    scaled(gbit_per_s * 1e9, &["bit/s", "kbit/s", "Mbit/s", "Gbit/s"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_up_moves_to_the_next_unit() {
        assert_eq!([850.0, 8904.0, 9999.0, 999_600.0].map(time), ["850 ns", "8.90 µs", "10.0 µs", "1.00 ms"]);
        assert_eq!([0, 1500, 65_536, 1 << 20].map(size), ["0 B", "1500 B", "64 KiB", "1 MiB"]);
        assert_eq!([0, 999, 1_002_003].map(count), ["0", "999", "1,002,003"]);
    }
}
