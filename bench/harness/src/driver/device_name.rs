//! What a measurement must know of a device's name before it is opened.

/// The device options that cause faults on purpose.
const FAULTS: [&str; 5] = ["drop", "reorder", "delay_us", "break_after", "seed"];

/// A name in full. As in the library, an empty one or one of options alone extends `ADVERB_DEVICE`, or else `auto`.
pub fn complete(name: &str) -> String {
    let lacks_kind = |name: &str| name.is_empty() || name.starts_with(',');
    let mut name = name.trim().to_owned();
    for default in [std::env::var("ADVERB_DEVICE").unwrap_or_default().trim(), "auto"] {
        if lacks_kind(&name) {
            name.insert_str(0, default);
        }
    }
    name
}

/// The value of an option. The last one given counts.
pub fn option<'a>(name: &'a str, key: &str) -> Option<&'a str> {
    let mut options = name.split_once(',')?.1.rsplit(',').filter_map(|part| part.split_once('='));
    options.find(|(given, _)| given.trim().eq_ignore_ascii_case(key)).map(|(_, value)| value.trim())
}

/// The options that cause faults, as `drop=1,seed=7`, or nothing.
pub fn faults(name: &str) -> String {
    let given = FAULTS.iter().filter_map(|key| Some(format!("{key}={}", option(name, key)?)));
    given.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::faults;

    #[test]
    fn faults_are_found_however_they_are_spelled() {
        assert_eq!(faults("udp:eth0, Seed = 7,gso=off,drop=1,DROP=2"), "drop=2,seed=7");
        assert_eq!(faults("shm:drop=1,pcap=seed=7"), "");
    }
}
