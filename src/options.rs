//! Device names: `KIND:TARGET,key=value,...`.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::error::{Error, Result};

/// A device name, split up.
#[derive(Clone, Debug)]
pub struct DeviceName {
    /// `udp`, `xdp`, `shm`, `verbs` or `auto`, in lower case. Not checked here.
    pub kind: String,
    /// What follows the colon.
    pub target: String,
    pub options: Options,
}

impl DeviceName {
    /// A name that is empty, or holds only `,key=value` options, extends `ADVERB_DEVICE` or else `auto`.
    pub fn parse(name: &str) -> Result<Self> {
        Self::parse_with_default(name, &std::env::var("ADVERB_DEVICE").unwrap_or_default())
    }

    fn parse_with_default(name: &str, default: &str) -> Result<Self> {
        let name = name.trim();
        let full = if name.is_empty() || name.starts_with(',') {
            format!("{default}{name}")
        } else {
            name.to_owned()
        };
        let mut parts = full.split(',').map(str::trim);
        let base = parts.next().filter(|base| !base.is_empty()).unwrap_or("auto");
        let (kind, target) = base.split_once(':').unwrap_or((base, ""));
        let given = parts.filter(|part| !part.is_empty()).map(|part| match part.split_once('=') {
            Some((key, value)) => Ok((key.trim().to_ascii_lowercase(), value.trim().to_owned())),
            None => {
                Err(Error::invalid(format!("the device option {part:?} has no value; write it as key=value")))
            }
        });
        let options = Options { given: given.collect::<Result<_>>()?, known: Vec::new() };
        Ok(Self { kind: kind.trim().to_ascii_lowercase(), target: target.trim().to_owned(), options })
    }
}

/// The options in a device's name. Each layer takes its own, and what is left over is an error.
#[derive(Clone, Debug, Default)]
pub struct Options {
    given: Vec<(String, String)>,
    known: Vec<&'static str>,
}

impl Options {
    /// Takes an option that `parse` understands. `expected` describes its values. The last one given counts.
    pub fn take_with<T>(
        &mut self,
        key: &'static str,
        expected: impl Display,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.known.push(key);
        let Some((_, value)) = self.given.extract_if(.., |(name, _)| name == key).last() else {
            return Ok(None);
        };
        let wrong =
            || Error::invalid(format!("the device option {key}={value} is not valid: it takes {expected}"));
        parse(&value).map(Some).ok_or_else(wrong)
    }

    /// Takes a number within `range`.
    pub fn number<T: FromStr + PartialOrd + Display>(
        &mut self,
        key: &'static str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.take_with(key, expected, |text| text.parse().ok().filter(|number| range.contains(number)))
    }

    /// Takes `on` or `off`.
    pub fn switch(&mut self, key: &'static str) -> Result<Option<bool>> {
        self.take_with(key, "on or off", |text| match text.to_ascii_lowercase().as_str() {
            "on" | "1" | "true" | "yes" => Some(true),
            "off" | "0" | "false" | "no" => Some(false),
            _ => None,
        })
    }

    /// Takes `addresses`, and returns whether it is `all`.
    pub fn all_addresses(&mut self) -> Result<bool> {
        let parse = |text: &str| ["one", "all"].iter().position(|word| text.eq_ignore_ascii_case(word));
        Ok(self.take_with("addresses", "one or all", parse)? == Some(1))
    }

    /// Gives an option a value, unless the name gives it another.
    pub fn imply(&mut self, key: &str, value: &str) {
        self.given.insert(0, (key.into(), value.into()));
    }

    pub fn has(&self, key: &str) -> bool {
        self.given.iter().any(|(name, _)| name == key)
    }

    /// Takes options that mean nothing to this device, whatever their values.
    pub fn pass_over(&mut self, keys: &[&str]) {
        self.given.retain(|(name, _)| !keys.contains(&name.as_str()));
    }

    /// Fails if an option was not taken, and lists the ones that exist.
    pub fn finish(&self) -> Result<()> {
        match self.given.first() {
            None => Ok(()),
            Some((key, _)) => Err(Error::invalid(format!(
                "this device has no option {key:?}; it takes {}",
                self.known.join(", ")
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DeviceName;

    #[test]
    fn spacing_and_case_do_not_matter() {
        let mut name = DeviceName::parse_with_default(" UDP: ::1 , GSO = Off ,\r\n", "").unwrap();
        assert_eq!((name.kind.as_str(), name.target.as_str()), ("udp", "::1"));
        assert_eq!(name.options.switch("gso"), Ok(Some(false)));
        assert_eq!(name.options.finish(), Ok(()));
    }

    #[test]
    fn bare_options_extend_the_default_and_override_its_own() {
        let mut name = DeviceName::parse_with_default(",dscp=2", "udp:lo,dscp=1").unwrap();
        assert_eq!(name.target, "lo");
        assert_eq!(name.options.number("dscp", 0..=63), Ok(Some(2)));
        assert_eq!(DeviceName::parse_with_default("", "").unwrap().kind, "auto");
    }

    #[test]
    fn a_wrong_option_is_named_with_what_would_be_right() {
        let mut options = DeviceName::parse_with_default("udp:lo,dscp=64,gos=off", "").unwrap().options;
        assert!(options.number("dscp", 0..=63).unwrap_err().message().contains("from 0 to 63"));
        assert_eq!(options.switch("gso"), Ok(None));
        assert_eq!(
            options.finish().unwrap_err().message(),
            "this device has no option \"gos\"; it takes dscp, gso"
        );
    }
}
