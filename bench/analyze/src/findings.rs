//! Puts what the scan counted into words: the verdict, the findings and the warnings.

use std::collections::BTreeSet;

use super::clues::{Clues, FlowClues};
use super::scan::{CHANNEL, IWARP, MAX_ENTRIES, RDMA_PROTOCOLS};
use super::summary::{Channel, Flow, Handshake, Outcome, Rdma, Remark, Summary};
use adverb_page::units::{count, counted};

/// No network is too narrow for a packet with this payload.
const ALWAYS_FITS: u32 = 256;

const MISSED: &str = "Nothing was sent again, so it is probably the capture that missed packets; try \
                      `tcpdump -B 65536`, or a mirror that neither samples nor is overloaded";
const CLOSED: &str = "The peer says that this queue pair is not connected, or has failed.";

/// Completes a scan's summary.
pub fn explain((mut summary, clues): (Summary, Clues)) -> Summary {
    let rdma = &summary.rdma;
    let mut findings = Remarks::default();
    if rdma.is_empty() {
        summary.verdict = "This capture holds no RDMA.".into();
        explain_absence(&mut findings, &clues, rdma);
    } else {
        summary.verdict = verdict(&summary, &clues);
        explain_handshakes(&mut findings, &rdma.handshakes);
        explain_refusals(&mut findings, rdma, &clues);
        explain_stalls(&mut findings, rdma, &clues);
        explain_channel_loss(&mut findings, rdma);
        explain_loss(&mut findings, rdma, &clues);
        explain_network(&mut findings, rdma, &clues);
        if findings.0.is_empty() {
            let text = match clues.samples {
                0 => "No sign of loss, refusal, corruption or congestion.",
                _ => "The samples hold no NAK and no sign of congestion. Rare trouble would escape them.",
            };
            findings.add("clean", text);
        }
    }
    summary.warnings = warnings(&summary.rdma, &clues);
    summary.findings = findings.0;
    summary
}

#[derive(Default)]
struct Remarks(Vec<Remark>);

impl Remarks {
    fn add(&mut self, kind: &str, text: impl Into<String>) {
        self.0.push(Remark { kind: kind.into(), text: text.into() });
    }

    fn has(&self, kinds: &[&str]) -> bool {
        self.0.iter().any(|remark| kinds.contains(&remark.kind.as_str()))
    }

    /// Adds a remark on `amount` things, if there are any. `text` gets them as "2 `noun`s".
    fn count(&mut self, kind: &str, amount: u64, noun: &str, text: impl FnOnce(String) -> String) {
        if amount > 0 {
            self.add(kind, text(counted(amount, noun)));
        }
    }

    /// Adds the first of `texts`, and says how many `noun`s are like it.
    fn first(&mut self, kind: &str, noun: &str, mut texts: impl Iterator<Item = String>) {
        let Some(text) = texts.next() else { return };
        match texts.count() as u64 {
            0 => self.add(kind, text),
            others => self.add(
                kind,
                format!("{text} The same goes for {}.", counted(others, &format!("other {noun}"))),
            ),
        }
    }

    fn flows(
        &mut self,
        kind: &str,
        rdma: &Rdma,
        clues: &Clues,
        text: impl Fn(&Flow, &FlowClues) -> Option<String>,
    ) {
        self.first(
            kind,
            "flow",
            rdma.flows.iter().zip(&clues.flows).filter_map(|(flow, clues)| text(flow, clues)),
        );
    }
}

fn verdict(summary: &Summary, clues: &Clues) -> String {
    let rdma = &summary.rdma;
    let names = summary.protocols.iter().map(|share| share.protocol.as_str());
    let routed: BTreeSet<_> = names.filter(|name| RDMA_PROTOCOLS.contains(name)).collect();
    let mut parts = Vec::new();
    let on_channels = clues.hellos + sum(rdma, |channel| channel.counts.packets);
    if rdma.counts.packets > on_channels {
        let names = if routed.is_empty() { "RoCEv2".into() } else { Vec::from_iter(routed).join(" and ") };
        parts.push(counted(rdma.counts.packets - on_channels, &format!("{names} packet")));
    }
    if on_channels > 0 {
        parts.push(counted(on_channels, &format!("{CHANNEL} packet")));
    }
    if rdma.flows.iter().any(|flow| flow.protocol == IWARP) {
        parts.push(counted(rdma.iwarp_messages, "iWARP message"));
    }
    format!(
        "This capture holds RDMA: {} in {}.",
        parts.join(" and "),
        counted(rdma.flows.len() as u64, "flow")
    )
}

fn sum(rdma: &Rdma, of: impl Fn(&Channel) -> u64) -> u64 {
    rdma.channels.iter().map(of).sum()
}

fn explain_absence(findings: &mut Remarks, clues: &Clues, rdma: &Rdma) {
    findings.count("not_roce", rdma.malformed, "datagram", |datagrams| {
        format!("RoCE's port received {datagrams}, but the contents are not RoCE.")
    });
    findings.add(
        "only_set_up",
        if clues.saw_set_up {
            "It holds only an RDMA tool's TCP set-up, in which the two sides swap addresses. So a tool did run, and \
             its RDMA went where the capture could not see it."
        } else {
            "A filter for the tool's port keeps only its TCP set-up. RoCEv2 goes to UDP port 4791."
        },
    );
    let ssh = if clues.saw_ssh { " It holds SSH, as a management interface would." } else { "" };
    findings.add(
        "wrong_interface",
        format!(
            "It may come from the wrong interface.{ssh} `rdma link` and `adverb info` name the right one."
        ),
    );
    findings.add(
        "bypassed_tap",
        "An RDMA NIC and AF_XDP both bypass the tap that tcpdump listens on. For a NIC, capture on the RDMA device \
         (`tcpdump -i mlx5_0`, or ibdump) or on a switch's mirror port. For adverb, add `,pcap=FILE` to the device.",
    );
    findings.add(
        "same_host",
        "Soft-RoCE between two programs on the same host never reaches an interface. Run them on two hosts.",
    );
}

fn explain_handshakes(findings: &mut Remarks, handshakes: &[Handshake]) {
    let with = |outcome| handshakes.iter().filter(move |handshake| handshake.outcome == outcome);
    let rejected = with(Outcome::Rejected).map(|handshake| {
        let reason = handshake.reason.as_deref().unwrap_or("the program refused");
        format!("The connection {} was rejected: {reason}.", handshake.name())
    });
    findings.first("rejected", "connection", rejected);
    let unanswered = with(Outcome::Unanswered).map(|handshake| {
        format!(
            "The request to connect {} got no answer. Check that the server has an RDMA device on that address, \
             and that no firewall is in the way.",
            handshake.name()
        )
    });
    findings.first("connect_unanswered", "connection", unanswered);
}

fn explain_refusals(findings: &mut Remarks, rdma: &Rdma, clues: &Clues) {
    let naks = &rdma.counts.naks_by_kind;
    findings.count("receiver_not_ready", naks.receiver_not_ready, "RNR NAK", |naks| {
        format!("The receiver ran out of buffers ({naks}). Post more receives, or post them sooner.")
    });
    findings.count("remote_access", naks.remote_access, "NAK", |naks| {
        format!(
            "Access to remote memory was refused ({naks}). Check the remote key, the address and length, and the \
             rights of the region and the queue pair."
        )
    });
    findings.count("invalid_request", naks.invalid_request, "NAK", |naks| {
        format!(
            "A request was refused as invalid ({naks}). The usual causes are a message longer than its receive \
             buffer, path MTUs that differ, and too many READs in flight."
        )
    });
    findings.count("remote_operation", naks.remote_operation + naks.other, "NAK", |naks| {
        format!("The receiver failed for a reason of its own ({naks}). See its error completions.")
    });
    findings.flows("terminated", rdma, clues, |flow, clues| {
        Some(format!("{} ended its iWARP connection: {}.", flow.source, clues.terminated?))
    });
}

/// Flows that could not go on.
fn explain_stalls(findings: &mut Remarks, rdma: &Rdma, clues: &Clues) {
    findings.flows("mtu", rdma, clues, |flow, clues| {
        let (arrives, name) = (size_limit(clues)?, flow.name());
        let lost = match (arrives, clues.stuck_payload) {
            (0, Some(payload)) => format!("packets of {payload} bytes"),
            _ => format!("packets over {arrives} bytes"),
        };
        Some(format!(
            "Only {lost} are lost: check the MTU. On {name}, smaller payloads arrive and larger ones never do. Lower \
             the path MTU, or raise the MTU of every hop."
        ))
    });
    findings.flows("peer_silent", rdma, clues, |flow, clues| {
        (clues.answered && clues.stuck_payload.is_some() && size_limit(clues).is_none()).then(|| {
            let cause = if clues.closed { CLOSED } else { "The peer ended, or the path broke." };
            format!("The answers to {} stopped, and the sender kept trying. {cause}", flow.name())
        })
    });
    findings.flows("unanswered", rdma, clues, |flow, clues| {
        let keeps_trying = clues.requests > 0 && (flow.counts.retransmitted > 0 || clues.stuck_payload.is_some());
        (keeps_trying && !clues.answered && size_limit(clues).is_none()).then(|| {
            let cause = match clues.closed {
                true => CLOSED,
                false => "Check the peer's queue pair number, GID and first PSN, the firewall (UDP port 4791) and the \
                          MTU; or the capture holds one direction only.",
            };
            format!("Nothing answers {}, and the sender keeps trying. {cause}", flow.name())
        })
    });
}

/// What happened to the channels' datagrams, beneath their flows.
fn explain_channel_loss(findings: &mut Remarks, rdma: &Rdma) {
    if findings.has(&["peer_silent", "unanswered"]) {
        return;
    }
    let probes = sum(rdma, |channel| channel.probes);
    let resent = sum(rdma, |channel| channel.counts.retransmitted) - probes;
    findings.count("loss", resent, "datagram", |datagrams| {
        format!(
            "Datagrams were lost on the way, or came very late: channels sent {datagrams} again. Look for drops at \
             switches and in receive buffers."
        )
    });
    findings.count("timeouts", if resent == 0 { probes } else { 0 }, "probe", |probes| {
        format!("Channels sent {probes} for want of an acknowledgement. One was lost, or the peer was slow to answer.")
    });
    let missed = rdma.channels.iter().filter(|channel| channel.counts.retransmitted + channel.reordered == 0);
    let gaps = missed.filter(|channel| channel.counts.gaps > 0).map(|channel| {
        format!("The channel {} has {}. {MISSED}.", channel.name(), counted(channel.counts.gaps, "gap"))
    });
    findings.first("gaps", "channel", gaps);
}

/// Loss that the flows recovered from. A stall explains its own NAKs and retransmissions better.
fn explain_loss(findings: &mut Remarks, rdma: &Rdma, clues: &Clues) {
    let (totals, late) = (&rdma.counts, clues.flows.iter().map(|flow| flow.late).sum::<u64>());
    let late = late + sum(rdma, |channel| channel.reordered);
    let retransmitted = totals.retransmitted - sum(rdma, |channel| channel.counts.retransmitted);
    let (sequence_naks, repeats) = (totals.naks_by_kind.sequence, counted(retransmitted, "request"));
    if sequence_naks > 0 && !findings.has(&["mtu"]) {
        let naks = counted(sequence_naks, "sequence NAK");
        let effect = if clues.samples > 0 {
            " among the samples".into()
        } else {
            format!(", and {repeats} sent again")
        };
        findings.add(
            "loss",
            format!(
                "Packets were lost or reordered on the way: {naks}{effect}. Each loss repeats all \
                 that followed it, so look for drops at switches and in receive buffers."
            ),
        );
    }
    if sequence_naks > 0 {
        return;
    }
    if totals.naks == 0 && retransmitted > 0 && !findings.has(&["mtu", "peer_silent", "unanswered"]) {
        findings.add(
            "timeouts",
            format!("No NAK explains {repeats} sent again. Packets or their answers were lost, or the timeout is too short."),
        );
    }
    findings.count("reordered", late, "packet", |packets| format!("{packets} came after later ones."));
    findings.flows("tcp_loss", rdma, clues, |flow, _| {
        (flow.protocol == IWARP && flow.counts.retransmitted > 0).then(|| {
            format!("TCP sent {} again on {}.", counted(flow.counts.retransmitted, "segment"), flow.name())
        })
    });
    findings.flows("gaps", rdma, clues, |flow, clues| {
        let cause = match flow.service.as_str() {
            "UC" => "UC does not resend, so those messages are lost, unless only the capture missed them",
            _ => MISSED,
        };
        (flow.counts.gaps > 0 && flow.counts.retransmitted + clues.late == 0 && clues.only_tails.is_none())
            .then(|| format!("{} has {}. {cause}.", flow.name(), counted(flow.counts.gaps, "gap")))
    });
}

/// The largest payload seen to arrive, if larger ones never do.
fn size_limit(clues: &FlowClues) -> Option<u32> {
    let stuck = clues
        .stuck_payload
        .filter(|&payload| clues.answered && payload > clues.largest_delivered.max(ALWAYS_FITS));
    stuck.map(|_| clues.largest_delivered).or(clues.only_tails)
}

fn explain_network(findings: &mut Remarks, rdma: &Rdma, clues: &Clues) {
    let totals = &rdma.counts;
    let wrong = totals.icrc_bad
        + rdma
            .flows
            .iter()
            .filter(|flow| flow.protocol == IWARP)
            .map(|flow| flow.counts.icrc_bad)
            .sum::<u64>();
    findings.count("bad_icrc", wrong, "packet", |packets| {
        let cause = match clues.rewritten_ids == wrong {
            true => "Another IPv4 ID would make it right, so something renumbers packets: try the sender with `gso=off`",
            false => "Look for a bad link, or for NAT: the ICRC covers addresses and ports",
        };
        format!("The ICRC is wrong on {packets}, which a receiver drops. {cause}.")
    });
    findings.count("malformed", rdma.malformed, "datagram", |datagrams| {
        format!("RoCE's port also received {datagrams} with contents that are not RoCE.")
    });
    // A capture near the receiver has the marks, and one near the sender only the reports of them.
    let channel_marks = sum(rdma, |channel| channel.counts.ecn.ce);
    let known = channel_marks.max(sum(rdma, |channel| channel.marks_reported));
    findings.count("congestion", known, "datagram", |datagrams| {
        format!(
            "The network is congested: ECN marked {datagrams} of channels, whose senders slow down for that."
        )
    });
    if totals.ecn.ce - channel_marks + totals.cnps > 0 {
        let (marked, cnps) = (counted(totals.ecn.ce - channel_marks, "packet"), counted(totals.cnps, "CNP"));
        let unheeded = if totals.cnps + clues.samples == 0 {
            " Without CNPs the sender will not slow down."
        } else {
            ""
        };
        findings.add(
            "congestion",
            format!("The network is congested: {marked} marked by ECN, and {cnps}.{unheeded}"),
        );
    }
    findings.count("paused", clues.pause_frames, "pause frame", |frames| {
        format!("Flow control held a sender back: {frames}.")
    });
    if let Some(mtu) = clues.icmp_mtu {
        findings.add(
            "icmp_too_big",
            format!("A router refused RoCE packets as too big for its MTU of {mtu}: lower the path MTU."),
        );
    }
    findings.count("fragmented", clues.fragmented, "RoCE packet", |packets| {
        format!("IP fragmented {packets}, and NICs drop fragments: check the MTU.")
    });
    if clues.port_unreachable {
        findings.add(
            "port_unreachable",
            "ICMP says that nothing listens on UDP port 4791: the peer has no open RoCE device.",
        );
    }
}

fn warnings(rdma: &Rdma, clues: &Clues) -> Vec<Remark> {
    let mut warnings = Remarks::default();
    if clues.cut_off {
        warnings
            .add("cut_off", "The file is cut off in the middle of a packet. What came before is counted.");
    }
    warnings.count("snapped", clues.snapped, "frame", |frames| {
        format!("The snap length shortened {frames}. Headers are counted, but ICRCs there are not checked; `tcpdump -s 0` keeps all.")
    });
    warnings.count("truncated", clues.truncated, "frame", |frames| {
        format!("Something cut {frames} short before the capture, as a switch's mirror does. Headers are counted, but ICRCs there are not checked.")
    });
    warnings.count("sampled", clues.samples, "frame", |frames| {
        format!(
            "sFlow sampled {frames}, as few as 1 in {}. The counts are of samples, which cannot show gaps, \
             retransmissions, handshakes, goodput or latency.",
            count(clues.sampling_rate.into())
        )
    });
    warnings.count("headless", clues.headless, "RDMA packet", |packets| {
        format!("The snap length cut {packets} inside the transport header, so flows lack them; use `tcpdump -s 128` or more.")
    });
    warnings.count("merged_unseen", clues.merged_unseen, "datagram", |datagrams| {
        format!("GSO or GRO merged {datagrams} whose later packets the snap length hides, so the counts are too low.")
    });
    warnings.count("frames_unseen", clues.incomplete_channels, "channel", |channels| {
        format!("The capture lacks the headers of some frames in {channels}, so their flows count too few operations.")
    });
    warnings.count("copies", rdma.copies, "RDMA packet", |packets| {
        format!("The capture saw {packets} again on another interface. Each counts once.")
    });
    if let Some((link_type, frames)) = clues.unknown_link {
        warnings.add(
            "unknown_link",
            format!("Link type {link_type} cannot be read, which leaves out {}.", counted(frames, "frame")),
        );
    }
    let limit = count(MAX_ENTRIES as u64);
    warnings.count("too_many_flows", clues.untracked_packets, "packet", |packets| {
        format!("Only the first {limit} flows are followed. That leaves out the history of {packets}.")
    });
    warnings.count("too_many_conversations", clues.untracked_frames, "frame", |frames| {
        format!("Only the first {limit} conversations are ranked. That leaves out {frames}.")
    });
    warnings.0
}
