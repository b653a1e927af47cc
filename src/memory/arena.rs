//! Zeroed memory on the largest pages that the host will give.

#![allow(unsafe_code)]

use std::fmt;

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::error::{Error, Result};

const HUGE_PAGE_BITS: u8 = 21;
const HUGE_PAGE: usize = 1 << HUGE_PAGE_BITS;
const MAX_NUMA_NODES: usize = 1024;

/// The pages behind an arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pages {
    /// Ordinary pages.
    Plain = 0,
    /// Transparent hugepages, which the kernel gives as far as it finds them.
    TransparentHuge = 1,
    /// Reserved 2 MiB pages.
    Hugetlb = 2,
}

impl fmt::Display for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plain => "plain pages",
            Self::TransparentHuge => "transparent hugepages",
            Self::Hugetlb => "hugetlb pages",
        })
    }
}

/// Zeroed memory to register, aligned to 2 MiB: on hugetlb pages, else transparent hugepages, else plain ones.
///
/// No page is touched until it is used. Carve many buffers from one arena, since each takes at least 2 MiB.
#[derive(Debug)]
pub struct Arena {
    mapping: MmapRaw,
    /// From the start of the mapping to the first hugepage boundary.
    skip: usize,
    size: usize,
    pages: Pages,
}

impl Arena {
    /// Maps `size` bytes.
    pub fn new(size: usize) -> Result<Self> {
        let rounded = size
            .checked_next_multiple_of(HUGE_PAGE)
            .filter(|rounded| (1..isize::MAX as usize - HUGE_PAGE).contains(rounded))
            .ok_or_else(|| Error::invalid(format!("an arena cannot have {size} bytes")))?;
        super::headroom::check(0)?;
        if let Ok(mapping) = MmapOptions::new().len(rounded).huge(Some(HUGE_PAGE_BITS)).map_anon() {
            return Ok(Self { mapping: mapping.into(), skip: 0, size, pages: Pages::Hugetlb });
        }
        let mapping: MmapRaw = MmapOptions::new()
            .len(rounded + HUGE_PAGE)
            .map_anon()
            .map_err(|e| {
                Error::os(format_args!("map an arena of {size} bytes"), e)
                    .cure("check `ulimit -v` and free memory")
            })?
            .into();
        super::headroom::check(0)?;
        let skip = mapping.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        // The advice is accepted even where transparent hugepages are switched off.
        let enabled = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
            .is_ok_and(|mode| !mode.contains("[never]"));
        let huge = enabled && mapping.advise_range(Advice::HugePage, skip, rounded).is_ok();
        Ok(Self { mapping, skip, size, pages: if huge { Pages::TransparentHuge } else { Pages::Plain } })
    }

    /// Maps `size` bytes that come from one NUMA node's memory while it has any.
    pub fn on_node(size: usize, node: u32) -> Result<Self> {
        const WORD: usize = libc::c_ulong::BITS as usize;
        let arena = Self::new(size)?;
        let mut nodes: [libc::c_ulong; MAX_NUMA_NODES / WORD] = [0; _];
        let word = nodes.get_mut(node as usize / WORD);
        *word.ok_or_else(|| Error::invalid(format!("there is no NUMA node {node}")))? =
            1 << (node as usize % WORD);
        let (start, length) = (arena.mapping.as_ptr(), arena.mapping.len());
        // SAFETY: the range is our own mapping, and the mask has as many bits as stated.
        let failed = unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                length,
                libc::MPOL_PREFERRED,
                nodes.as_ptr(),
                MAX_NUMA_NODES,
                0,
            ) != 0
        };
        if failed {
            let error = Error::os(
                format_args!("place an arena on NUMA node {node}"),
                std::io::Error::last_os_error(),
            );
            return Err(error.cure("`lscpu` lists this host's nodes"));
        }
        Ok(arena)
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(self.skip)
    }

    /// The size that was asked for.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The pages that it got.
    pub fn pages(&self) -> Pages {
        self.pages
    }
}
