//! Protection domains, XRC domains and address handles.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::abi::GPURDMA_CAN_XRC;
use super::provider::{self, Object};
use super::transition::check_route;
use super::watch::Watchlist;
use super::{Completion, Nic, Provider, Route};
use crate::error::{Result, ensure};

pub struct Domain {
    pub(super) inner: Box<dyn provider::Domain>,
    pub(super) watched: Watchlist,
    pub(super) nic: Arc<Nic>,
}

impl Domain {
    pub fn new(nic: &Arc<Nic>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            inner: nic.device.domain()?,
            watched: Watchlist::default(),
            nic: Arc::clone(nic),
        }))
    }

    pub fn raw(&self) -> *mut c_void {
        self.inner.raw()
    }

    pub(super) fn check_owns(&self, other: &Self, what: &str) -> Result<()> {
        ensure!(
            std::ptr::eq(self, other),
            InvalidArgument,
            "the {what} belongs to another protection domain"
        );
        Ok(())
    }
}

pub struct XrcDomain {
    pub(super) inner: Box<dyn Object>,
    pub(super) nic: Arc<Nic>,
}

impl XrcDomain {
    /// Processes that give the same `file` share the domain.
    pub fn new(nic: &Arc<Nic>, file: Option<BorrowedFd>) -> Result<Self> {
        nic.require(GPURDMA_CAN_XRC, "XRC")?;
        Ok(Self { inner: nic.device.xrc_domain(file)?, nic: Arc::clone(nic) })
    }

    pub fn raw(&self) -> *mut c_void {
        self.inner.raw()
    }
}

pub struct AddressHandle {
    inner: Box<dyn Object>,
    pub(super) domain: Arc<Domain>,
}

impl AddressHandle {
    pub fn new(domain: &Arc<Domain>, route: &Route) -> Result<Self> {
        check_route(&domain.nic, route)?;
        Ok(Self { inner: domain.inner.address_handle(route)?, domain: Arc::clone(domain) })
    }

    /// The way back to the sender of a datagram, whose receive began with `header`.
    pub fn reply(domain: &Arc<Domain>, completion: &Completion, header: &[u8; 40]) -> Result<Self> {
        Self::new(domain, &domain.inner.reply_route(domain.nic.info().port, completion, header)?)
    }

    /// What the provider finds in requests.
    pub(super) fn token(&self) -> *mut c_void {
        self.inner.raw()
    }

    pub fn raw(&self) -> *mut c_void {
        if self.domain.nic.provider() == Provider::Verbs { self.token() } else { std::ptr::null_mut() }
    }
}
