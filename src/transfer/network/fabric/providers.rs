//! Finding libfabric's providers, and opening a card for each of their domains.

use std::ffi::{CStr, CString};
use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::FabricCard;
use super::sys::{self, Libfabric};
use crate::error::{Result, ensure};
use crate::transfer::control::CardInfo;
use crate::transfer::network::Opened;
use crate::transfer::poller::Poller;

/// A list of descriptions that libfabric has allocated.
pub struct Infos(pub *mut sys::Info, pub &'static Libfabric);

// SAFETY: it is plain data.
unsafe impl Send for Infos {}

impl Drop for Infos {
    fn drop(&mut self) {
        // SAFETY: the list is ours, or null.
        unsafe { (self.1.free_info)(self.0) };
    }
}

/// What a provider offers. TCP is asked for the interface that has `source`.
fn search(library: &'static Libfabric, provider: &CStr, source: Option<&CStr>) -> Infos {
    let mut found = Infos(null_mut(), library);
    // SAFETY: a duplicate of nothing is a zeroed description with all its parts, and it frees the name.
    unsafe {
        let hints = Infos((library.duplicate_info)(null()), library);
        let Some(wanted) = hints.0.as_mut() else { return found };
        wanted.caps = sys::MSG | sys::RMA;
        *wanted.ep_type = sys::EP_RDM;
        (*wanted.fabric).provider = libc::strdup(provider.as_ptr());
        let domain = &mut *wanted.domain;
        domain.threading = sys::THREAD_DOMAIN;
        domain.mr_mode =
            sys::MR_LOCAL | sys::MR_VIRT_ADDR | sys::MR_ALLOCATED | sys::MR_PROV_KEY | sys::MR_ENDPOINT;
        if source.is_some() {
            (domain.control_progress, domain.data_progress) = (sys::PROGRESS_MANUAL, sys::PROGRESS_MANUAL);
        }
        let (node, flags) = source.map_or((null(), 0), |source| (source.as_ptr(), sys::SOURCE));
        (library.get_info)(library.version, node, null(), flags, hints.0, &mut found.0);
    }
    found
}

/// Each with whether it is TCP. In version 1.17, `net` is what later versions call `tcp`.
const PROVIDERS: [(&CStr, bool); 4] = [(c"efa", false), (c"cxi", false), (c"net", true), (c"tcp", true)];
const PROVIDER_HINT: &str = "TCP needs version 1.17 or newer, and an FI_PROVIDER that allows net and tcp";

impl Infos {
    /// Each description, with the names of its domain and its provider.
    fn usable(&self) -> impl Iterator<Item = (&sys::Info, [String; 2])> {
        // SAFETY: the list lives as long as this does.
        let all = unsafe { std::iter::successors(self.0.as_ref(), |info| info.next.as_ref()) };
        let named = all.map(|info| {
            // SAFETY: each entry of the list has its domain and fabric, whose names are C strings.
            let names =
                unsafe { [(*info.domain).name, (*info.fabric).provider].map(|text| CStr::from_ptr(text)) };
            (info, names.map(|text| text.to_string_lossy().into_owned()))
        });
        // It is all that older versions have for TCP, and it crashes when a lane is closed.
        named.filter(|(_, [_, provider])| !provider.ends_with("ofi_rxm"))
    }
}

pub fn check() -> Result<()> {
    sys::keeping_signal_handlers(|| {
        let library = Libfabric::get()?;
        let is_there = |(provider, _)| search(library, provider, None).usable().next().is_some();
        ensure!(
            PROVIDERS.into_iter().any(is_there),
            Unavailable,
            "libfabric has no provider; {PROVIDER_HINT}"
        );
        Ok(())
    })
}

/// The domains of EFA or Slingshot, and last TCP's.
pub fn open(ip: IpAddr, poller: &Arc<Poller>) -> Result<Opened> {
    let source = CString::new(ip.to_string()).expect("an IP address has no NUL");
    sys::keeping_signal_handlers(|| {
        let (library, mut cards) = (Libfabric::get()?, Opened::new());
        for (provider, is_tcp) in PROVIDERS {
            for (info, [name, link]) in search(library, provider, is_tcp.then_some(&source)).usable() {
                if cards.iter().all(|(known, _)| known.name != name) {
                    let card = FabricCard::open(library, info, is_tcp, poller)?;
                    let link = if link == "net" { "tcp".into() } else { link };
                    cards.push((CardInfo { name, link, rank: is_tcp.into() }, Box::new(card)));
                }
                if is_tcp {
                    return Ok(cards);
                }
            }
        }
        ensure!(!cards.is_empty(), Unavailable, "libfabric has no provider for {ip}; {PROVIDER_HINT}");
        Ok(cards)
    })
}
