//! The device: one port, one GID, and a thread.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use super::cq::Cq;
use super::domain::Domain;
use super::hub::{Hub, MAX_PAIRS};
use super::keys::MAX_KEYS;
use super::link::socket_name;
use super::listener::LinkListener;
use super::service::Service;
use super::{MAX_MESSAGE, MTU};
use crate::error::{Result, ensure};
use crate::rdma::abi::*;
use crate::rdma::provider::{self, Object, c_field};
use crate::rdma::{CqOptions, Event, GidEntry, NicInfo, PortInfo, VerbsApi};
use crate::sync::threads;

struct Nic {
    hub: Arc<Hub>,
    service: Option<JoinHandle<()>>,
}

pub fn open() -> Result<Box<dyn provider::Nic>> {
    let hub = Arc::new(Hub::new()?);
    let listener = LinkListener::new(socket_name(&hub.gid))?;
    let service = Service::new(Arc::clone(&hub), listener)?;
    Ok(Box::new(Nic { hub, service: Some(threads::spawn("gpurdma-shm", move || service.run())?) }))
}

impl Drop for Nic {
    fn drop(&mut self) {
        self.hub.is_closing.store(true, Ordering::Release);
        self.hub.service_bell.ring();
        self.service.take().map(JoinHandle::join);
    }
}

impl Object for Nic {}

impl provider::Nic for Nic {
    fn info(&self) -> NicInfo {
        NicInfo {
            struct_size: size_of::<NicInfo>(),
            provider: GPURDMA_PROVIDER_SHM,
            capabilities: GPURDMA_CAN_ATOMICS
                | GPURDMA_CAN_SRQ
                | GPURDMA_CAN_WINDOW_TYPE_1
                | GPURDMA_CAN_WINDOW_TYPE_2
                | GPURDMA_CAN_ATOMIC_WRITE
                | GPURDMA_CAN_EXTENDED_QP
                | GPURDMA_CAN_EXTENDED_CQ,
            port_count: 1,
            port: 1,
            gid_index: 0,
            max_queue_depth: 1 << 16,
            max_buffers: 32,
            max_cq_depth: 1 << 26,
            max_srq_depth: 1 << 20,
            max_qps: MAX_PAIRS,
            max_regions: MAX_KEYS,
            max_rd_atomic: 128,
            max_dest_rd_atomic: 128,
            vendor_id: 0,
            max_message: MAX_MESSAGE,
            max_region: 1 << 52,
            guid: u128::from_be_bytes(self.hub.gid) as u64,
            raw: std::ptr::null_mut(),
            name: c_field("shm"),
            firmware: c_field(env!("CARGO_PKG_VERSION")),
            reason: c_field(""),
        }
    }

    fn port(&self, _port: u32) -> Result<PortInfo> {
        Ok(PortInfo {
            struct_size: size_of::<PortInfo>(),
            state: GPURDMA_PORT_ACTIVE,
            link: GPURDMA_LINK_SHM,
            mtu: MTU,
            max_mtu: MTU,
            gid_count: 1,
            pkey_count: 1,
            max_message: MAX_MESSAGE,
            ..Default::default()
        })
    }

    fn gids(&self, _port: u32) -> Result<Vec<GidEntry>> {
        Ok(vec![GidEntry { gid: self.hub.gid, kind: GPURDMA_GID_SHM, ..Default::default() }])
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.hub.event_bell.fd()
    }

    fn next_event(&self) -> Result<Option<Event>> {
        Ok(self.hub.next_event())
    }

    fn domain(&self) -> Result<Box<dyn provider::Domain>> {
        Ok(Box::new(Domain::new(&self.hub)))
    }

    fn cq(&self, options: &CqOptions) -> Result<Box<dyn provider::Cq>> {
        ensure!(!options.timestamps, Unsupported, "shm has no time stamps");
        let kind = if options.kind == VerbsApi::Auto { VerbsApi::Basic } else { options.kind };
        Ok(Box::new(Cq { kind, members: Arc::default(), alarm: Arc::default() }))
    }
}
