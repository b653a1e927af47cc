//! From a probe's timestamps to the parts of its round trip.
//!
//! Four clocks are involved: each side's `CLOCK_TAI` and each side's NIC. A stamp is only ever subtracted from
//! another of the same clock, and the rest is arithmetic on durations.

use serde::Serialize;

use super::summary::{Basis, Figure, Percentiles};
use crate::results::carries;

/// The figures in the order of [`Probe::figures`].
pub const NAMES: [&str; 10] = [
    "SW_RTT",
    "HW_RTT",
    "SW_TIME",
    "PEER_TIME",
    "PEER_XSK_TIME",
    "PEER_DRV_TIME",
    "FABRIC_RTT",
    "RX_XDP_TO_XSK",
    "TX_XSK_TO_DEV",
    "HW_TIME",
];

/// A positive number of nanoseconds and what it rests on, or `None` for a figure that is unavailable.
pub type Value = Option<(u64, Basis)>;

/// One probe's raw stamps, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Probe {
    pub id: u32,
    /// On our `CLOCK_TAI`: the request is submitted, and the driver has it.
    pub tx_user: Option<u64>,
    pub tx_driver: Option<u64>,
    /// On our NIC's clock: the request leaves, and the first reply comes.
    pub tx_hardware: Option<u64>,
    pub rx_hardware: Option<u64>,
    /// On our `CLOCK_TAI`: the XDP program sees the first reply, and user space does.
    pub rx_xdp: Option<u64>,
    pub rx_user: Option<u64>,
    /// What the server's three replies said, and on which of its clocks.
    pub peer_rx: Option<u64>,
    pub peer_rx_basis: Basis,
    pub peer_tx: Option<u64>,
    pub peer_tx_basis: Basis,
    pub peer_xsk: Option<u64>,
}

impl Probe {
    pub fn figures(&self) -> [Value; 10] {
        let sw_rtt = elapsed(self.tx_user, self.rx_user, Basis::Software);
        // A part that is longer than the whole comes from a clock that jumped, or a stamp that wrapped.
        let part = |value: Value| value.filter(|&(ns, _)| sw_rtt.is_some_and(|(whole, _)| ns < whole));
        let hw_rtt = part(match self.tx_hardware.and(self.rx_hardware) {
            Some(_) => elapsed(self.tx_hardware, self.rx_hardware, Basis::Hardware),
            None => elapsed(self.tx_driver, self.rx_xdp, Basis::Software),
        });
        let one_clock = self.peer_rx_basis == self.peer_tx_basis;
        let peer_time = part(elapsed(self.peer_rx, self.peer_tx, self.peer_rx_basis).filter(|_| one_clock));
        let peer_xsk_time = part(elapsed(Some(0), self.peer_xsk, Basis::Software));
        let rx_xdp_to_xsk = part(elapsed(self.rx_xdp, self.rx_user, Basis::Software));
        let tx_xsk_to_dev = part(elapsed(self.tx_user, self.tx_driver, Basis::Software));

        // These three are software durations by definition, so the NIC's stamps alone decide a remainder's basis.
        let [whole, peer_user, receiving, sending] = [sw_rtt, peer_xsk_time, rx_xdp_to_xsk, tx_xsk_to_dev]
            .map(|value| value.map(|(ns, _)| (ns, Basis::Hardware)));
        let sw_time = minus(whole, hw_rtt);
        [
            sw_rtt,
            hw_rtt,
            sw_time,
            peer_time,
            peer_xsk_time,
            minus(peer_time, peer_user),
            minus(hw_rtt, peer_time),
            rx_xdp_to_xsk,
            tx_xsk_to_dev,
            // With software stamps nothing is left here, so it is unavailable.
            minus(minus(sw_time, receiving), sending),
        ]
    }
}

fn elapsed(from: Option<u64>, to: Option<u64>, basis: Basis) -> Value {
    to?.checked_sub(from?).filter(|&ns| ns > 0).map(|ns| (ns, basis))
}

fn minus(whole: Value, part: Value) -> Value {
    let ((whole, one), (part, other)) = (whole?, part?);
    elapsed(Some(part), Some(whole), one.min(other))
}

/// Each figure over those probes that gave it on the best basis, so that hardware and software never mix.
pub fn summarise(probes: &[Probe]) -> Vec<Figure> {
    let summary = |(index, name): (usize, &str)| {
        let values = || probes.iter().filter_map(|probe| probe.figures()[index]);
        let basis = values().map(|(_, basis)| basis).max().unwrap_or_default();
        let mut samples: Vec<_> = values().filter(|value| value.1 == basis).map(|(ns, _)| ns).collect();
        samples.sort_unstable();
        let at = |thousandths: usize| samples[(samples.len() * thousandths).div_ceil(1000) - 1];
        let carried =
            |thousandths| carries(samples.len() as u64, thousandths as f64 / 10.0).then(|| at(thousandths));
        let ns = samples.first().map(|&min| Percentiles {
            min,
            p50: at(500),
            p90: carried(900),
            p99: carried(990),
            p999: carried(999),
            max: at(1000),
        });
        Figure { name: name.into(), basis, samples: samples.len() as u64, ns }
    };
    NAMES.into_iter().enumerate().map(summary).collect()
}

#[cfg(test)]
pub mod tests {
    use Basis::{Hardware, Software};

    use super::*;

    /// The published example of the original xskrtt, on simulated clocks that start at the given readings.
    pub fn example([host, nic, peer_nic]: [u64; 3]) -> Probe {
        Probe {
            id: 1,
            tx_user: Some(host),
            tx_driver: Some(host + 1502),
            tx_hardware: Some(nic + 3000),
            peer_rx: Some(peer_nic + 4000),
            peer_tx: Some(peer_nic + 4000 + 7555),
            rx_hardware: Some(nic + 3000 + 9537),
            rx_xdp: Some(host + 16645 - 1973),
            rx_user: Some(host + 16645),
            peer_xsk: Some(321),
            peer_rx_basis: Hardware,
            peer_tx_basis: Hardware,
        }
    }

    const EPOCHS: [u64; 3] = [1_800_000_000_000_000_000, 5, 77_000_000_000];

    fn figure(probe: Probe, name: &str) -> Value {
        probe.figures()[NAMES.iter().position(|&known| known == name).unwrap()]
    }

    #[test]
    fn the_example_comes_out_whatever_the_clocks_read() {
        let ns = [16645, 9537, 7108, 7555, 321, 7234, 1982, 1973, 1502, 3633];
        let [s, h] = [Software, Hardware];
        let expected: Vec<_> = ns.into_iter().zip([s, h, h, h, s, h, h, s, s, h]).map(Some).collect();
        let readings = [0, 37_000_000_000, EPOCHS[0], u64::MAX - 20_000];
        for clocks in (0..64).map(|n| [n % 4, n / 4 % 4, n / 16].map(|which| readings[which])) {
            assert_eq!(example(clocks).figures()[..], expected, "{clocks:?}");
        }
    }

    #[test]
    fn one_hardware_stamp_is_never_paired_with_a_software_one() {
        let whole = example(EPOCHS);
        for probe in [Probe { tx_hardware: None, ..whole }, Probe { rx_hardware: None, ..whole }] {
            assert_eq!(figure(probe, "HW_RTT"), Some((16645 - 1973 - 1502, Software)));
            assert_eq!(figure(probe, "FABRIC_RTT"), Some((1982 + 3633, Software)));
            assert_eq!(figure(probe, "PEER_DRV_TIME"), Some((7234, Hardware)));
            assert_eq!(figure(probe, "HW_TIME"), None);
        }
        assert_eq!(figure(Probe { peer_tx_basis: Software, ..whole }, "PEER_TIME"), None);
        let software_peer = Probe { peer_rx_basis: Software, peer_tx_basis: Software, ..whole };
        assert_eq!(figure(software_peer, "FABRIC_RTT"), Some((1982, Software)));
    }

    #[test]
    fn zero_negative_and_wrapped_values_are_unavailable() {
        let whole = example(EPOCHS);
        for (probe, name) in [
            (Probe { peer_tx: whole.peer_rx, ..whole }, "PEER_TIME"),
            (Probe { peer_tx: Some(1), ..whole }, "PEER_TIME"),
            (Probe { peer_tx: Some(EPOCHS[0]), ..whole }, "PEER_TIME"),
            (Probe { peer_tx: whole.peer_rx.map(|ns| ns + 10_000), ..whole }, "FABRIC_RTT"),
            (Probe { peer_xsk: Some(u64::MAX - 9), ..whole }, "PEER_XSK_TIME"),
            (Probe { peer_xsk: Some(7555), ..whole }, "PEER_DRV_TIME"),
            (Probe { rx_hardware: Some(1), ..whole }, "HW_RTT"),
            (Probe { rx_user: None, ..whole }, "SW_TIME"),
        ] {
            assert_eq!(figure(probe, name), None, "{name} of {probe:?}");
        }
    }

    #[test]
    fn percentiles_are_over_the_best_stamps_only() {
        let whole = example(EPOCHS);
        let mut probes: Vec<_> = (1..=1000)
            .rev()
            .map(|ns| Probe { rx_hardware: whole.tx_hardware.map(|tx| tx + ns), ..whole })
            .collect();
        probes.extend([Probe { rx_hardware: None, ..whole }, Probe::default()]);
        let figures = summarise(&probes);
        let ns = Some(Percentiles {
            min: 1,
            p50: 500,
            p90: Some(900),
            p99: Some(990),
            p999: Some(999),
            max: 1000,
        });
        assert_eq!(figures[1], Figure { name: "HW_RTT".into(), basis: Hardware, samples: 1000, ns });
        assert!(
            summarise(&[]).iter().all(|figure| figure.basis == Basis::Unavailable && figure.ns.is_none())
        );
    }
}
