//! Frames out of a pcap or pcapng stream, gzipped or not.

use std::io::{self, Read};

use anyhow::{Context, Result, anyhow, bail};
use flate2::read::MultiGzDecoder;
use pcap_parser::{self as pcap, Block, PcapHeader, nom};

/// Twice the largest frame that BIG TCP makes.
const MAX_FRAME: u32 = 1 << 20;
/// The longest pcapng block, which is also Wireshark's limit.
const MAX_BLOCK: usize = 16 << 20;
const MAX_INTERFACES: usize = 1 << 16;
/// Small enough to stay in the cache between the read and the analysis. A fuzzer's short files need refills too.
const READ_SIZE: usize = if cfg!(fuzzing) { 500 } else { 128 << 10 };
const SECOND: u64 = 1_000_000_000;
const GZIP: [u8; 2] = [0x1f, 0x8b];
const PCAPNG: [u8; 4] = *b"\n\r\r\n";

/// One record of a capture.
pub struct Frame<'a> {
    pub time_ns: u64,
    pub link_type: u16,
    /// Which of a pcapng file's interfaces saw it.
    pub interface: u32,
    pub captured: &'a [u8],
    /// Its length before the snap length cut it.
    pub length: usize,
}

/// Passes each frame to `visit`. Returns false if the input ended in the middle of one.
pub fn read_frames(mut input: impl Read, visit: impl FnMut(Frame<'_>)) -> Result<bool> {
    let mut magic = Vec::new();
    input.by_ref().take(GZIP.len() as u64).read_to_end(&mut magic)?;
    let input = magic.as_slice().chain(input);
    let input: Box<dyn Read> =
        if magic == GZIP { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) };
    read_records(Window { input, bytes: Vec::new(), start: 0, end: 0, offset: 0, cut_off: false }, visit)
}

fn read_records(mut window: Window<'_>, mut visit: impl FnMut(Frame<'_>)) -> Result<bool> {
    let (mut format, mut frames) = (Format::Unknown, 0u64);
    loop {
        let step = format.step(&window.bytes[window.start..window.end], &mut |frame| {
            frames += 1;
            visit(frame);
        });
        match step {
            Ok(Some(length)) => {
                window.start += length;
                window.offset += length as u64;
            }
            Ok(None) if window.refill()? => {}
            Ok(None) if window.offset > 0 => return Ok(window.start == window.end && !window.cut_off),
            Ok(None) if window.end == 0 && !window.cut_off => {
                bail!("it is empty; a capture that is killed before its buffer is written ends so")
            }
            Ok(None) => bail!("it ends after {} bytes, before a capture's header would", window.end),
            Err(cause) if window.offset == 0 => return Err(cause),
            Err(cause) => bail!(
                "it is damaged at byte {0}, after {frames} packets: {cause}. A transfer in text mode or a second \
                 writer does this; `head -c {0}` of the uncompressed file is the sound part",
                window.offset
            ),
        }
    }
}

/// The part of the input that has been read and not yet parsed.
struct Window<'a> {
    input: Box<dyn Read + 'a>,
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// Of `start`, in the whole input.
    offset: u64,
    /// The compressed stream ended early.
    cut_off: bool,
}

impl Window<'_> {
    /// Returns false at the end of the input.
    fn refill(&mut self) -> Result<bool> {
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        self.bytes.resize(self.bytes.len().max(self.end + READ_SIZE), 0);
        match self.input.read(&mut self.bytes[self.end..]) {
            Ok(length) => {
                self.end += length;
                Ok(length > 0)
            }
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.cut_off = true;
                Ok(false)
            }
            Err(error) => Err(error.into()),
        }
    }
}

enum Format {
    Unknown,
    Pcap(PcapHeader),
    Pcapng(Section),
}

#[derive(Default)]
struct Section {
    big_endian: bool,
    interfaces: Vec<Interface>,
    /// Stands in for the time that simple packet blocks lack.
    latest_ns: u64,
}

struct Interface {
    link_type: u16,
    snap_length: u32,
    ticks_per_second: u128,
    offset_ns: i64,
}

impl Format {
    /// Parses the record at the start of `bytes` and returns its length, or `None` if it is incomplete.
    fn step(&mut self, bytes: &[u8], visit: &mut impl FnMut(Frame<'_>)) -> Result<Option<usize>> {
        let Some(start) = bytes.first_chunk::<12>() else { return Ok(None) };
        // Looking for a header at every record lets captures be joined with `cat`.
        if matches!(start, [_, _, 0xb2, 0xa1, 2, 0, 4, 0, ..] | [0xa1, 0xb2, _, _, 0, 2, 0, 4, ..]) {
            return match pcap::parse_pcap_header(bytes) {
                Ok((_, header)) => {
                    let length = header.size();
                    *self = Self::Pcap(header);
                    Ok(Some(length))
                }
                Err(nom::Err::Incomplete(_)) => Ok(None),
                Err(_) => bail!("it is a variant of pcap that only Wireshark reads; convert it with editcap"),
            };
        }
        if start[..4] == PCAPNG && matches!(start[8..], [0x1a, 0x2b, 0x3c, 0x4d] | [0x4d, 0x3c, 0x2b, 0x1a]) {
            *self = Self::Pcapng(Section { big_endian: start[8] == 0x1a, ..Section::default() });
        }
        match self {
            Self::Unknown => bail!("{}", what_else(start)),
            Self::Pcap(header) => pcap_record(header, bytes, visit),
            Self::Pcapng(section) => section.block(bytes, visit),
        }
    }
}

fn what_else(start: &[u8]) -> &'static str {
    match start {
        [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', ..]
        | [b'B', b'Z', b'h', ..]
        | [0x04, 0x22, 0x4d, 0x18, ..]
        | [b'P', b'K', 3, 4, ..]
        | [0x1f, 0x8b, ..] => {
            "it is an archive or compressed, and not just once with gzip; unpack it, or pipe it to `adverb analyze -`"
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0xef, 0xbb, 0xbf, ..] | [0xef, 0xbf, 0xbd, ..] => {
            "it is Unicode text, not a capture; an editor or PowerShell's `>` does this to one, so copy the original"
        }
        [b'\r', b'\n', b'\r', ..] | [b'\n', b'\r' | b'\n', b'\n' | b'\r', ..] => {
            "its pcapng header is damaged, as by a transfer in text mode; copy the original in binary mode"
        }
        _ if start.iter().all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace()) => {
            "it is text, not a capture; save packets with `tcpdump -w FILE`, not with `>`"
        }
        _ => "it is neither pcap nor pcapng; editcap converts most other capture formats",
    }
}

fn pcap_record(
    header: &PcapHeader,
    bytes: &[u8],
    visit: &mut impl FnMut(Frame<'_>),
) -> Result<Option<usize>> {
    let parsed = match (header.is_modified_format(), header.is_bigendian()) {
        (true, _) => pcap::parse_pcap_frame_modified(bytes),
        (_, true) => pcap::parse_pcap_frame_be(bytes),
        _ => pcap::parse_pcap_frame(bytes),
    };
    let (rest, record) = match parsed {
        Ok((rest, record)) if record.caplen <= MAX_FRAME => (rest, record),
        Err(nom::Err::Incomplete(nom::Needed::Size(more))) if more.get() <= MAX_FRAME as usize => {
            return Ok(None);
        }
        _ => bail!("a packet claims to be longer than {MAX_FRAME} bytes"),
    };
    if record.origlen == 0 && record.caplen == 0 {
        bail!("a packet has no length");
    }
    let tick_ns = if header.is_nanosecond_precision() { 1 } else { 1000 };
    visit(Frame {
        time_ns: u64::from(record.ts_sec) * SECOND + u64::from(record.ts_usec) * tick_ns,
        // The upper bits tell of a frame check sequence, which IP's own length makes harmless.
        link_type: header.network.0 as u16,
        interface: 0,
        captured: record.data,
        length: record.origlen.max(record.caplen) as usize,
    });
    Ok(Some(bytes.len() - rest.len()))
}

impl Section {
    fn block(&mut self, bytes: &[u8], visit: &mut impl FnMut(Frame<'_>)) -> Result<Option<usize>> {
        let parsed = if self.big_endian { pcap::parse_block_be(bytes) } else { pcap::parse_block_le(bytes) };
        let (rest, block) = match parsed {
            Ok(parsed) => parsed,
            Err(nom::Err::Incomplete(_)) if (bytes.len() + 1..=MAX_BLOCK).contains(&self.claimed(bytes)) => {
                return Ok(None);
            }
            // The parser wants a block's fixed part before it looks at the length.
            Err(nom::Err::Incomplete(_)) if bytes.len() < 32 => return Ok(None),
            Err(_) => bail!("a pcapng block's lengths make no sense"),
        };
        let length = bytes.len() - rest.len();
        if length < 12 || bytes[4..8] != bytes[length - 4..length] {
            bail!("a pcapng block's two lengths differ");
        }
        match block {
            Block::InterfaceDescription(description) => self.add_interface(&description)?,
            Block::EnhancedPacket(packet) => {
                let interface = self.interface(packet.if_id)?;
                let ticks = u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low);
                let time_ns = (u128::from(ticks) * u128::from(SECOND) / interface.ticks_per_second) as u64;
                let frame = Frame {
                    time_ns: time_ns.saturating_add_signed(interface.offset_ns),
                    link_type: interface.link_type,
                    interface: packet.if_id,
                    captured: packet
                        .data
                        .get(..packet.caplen as usize)
                        .context("a packet overruns its block")?,
                    length: packet.origlen.max(packet.caplen) as usize,
                };
                self.latest_ns = frame.time_ns;
                visit(frame);
            }
            Block::SimplePacket(packet) => {
                let &Interface { link_type, snap_length, .. } = self.interface(0)?;
                let captured =
                    &packet.data[..packet.data.len().min(packet.origlen.min(snap_length) as usize)];
                let length = packet.origlen as usize;
                visit(Frame { time_ns: self.latest_ns, link_type, interface: 0, captured, length });
            }
            _ => {}
        }
        Ok(Some(length))
    }

    /// The length that the block at the start of `bytes` gives itself.
    fn claimed(&self, bytes: &[u8]) -> usize {
        let field = [bytes[4], bytes[5], bytes[6], bytes[7]];
        (if self.big_endian { u32::from_be_bytes(field) } else { u32::from_le_bytes(field) }) as usize
    }

    fn interface(&self, index: u32) -> Result<&Interface> {
        self.interfaces.get(index as usize).ok_or_else(|| anyhow!("interface {index} was never described"))
    }

    // The crate's own accessors refuse binary time resolutions, and read offsets as little-endian.
    fn add_interface(&mut self, description: &pcap::InterfaceDescriptionBlock<'_>) -> Result<()> {
        if self.interfaces.len() == MAX_INTERFACES {
            bail!("it describes more than {MAX_INTERFACES} interfaces");
        }
        let base: u128 = if description.if_tsresol & 0x80 == 0 { 10 } else { 2 };
        let offset = description.if_tsoffset;
        let offset_s = if self.big_endian { offset.swap_bytes() } else { offset };
        self.interfaces.push(Interface {
            link_type: description.linktype.0 as u16,
            snap_length: if description.snaplen == 0 { u32::MAX } else { description.snaplen },
            ticks_per_second: base.saturating_pow(u32::from(description.if_tsresol & 0x7f)),
            offset_ns: offset_s.saturating_mul(SECOND as i64),
        });
        Ok(())
    }
}
