//! Queue pairs, completion queues and regions, over libibverbs or shared memory.
//!
//! The objects here check arguments, keep parents alive and explain failures. The work itself
//! is done by a provider, behind the traits of [`provider`].

pub mod abi;
mod provider;
mod work;

mod shm;
mod verbs;

mod admission;
mod site;
mod transition;
mod watch;
mod wire;

mod choice;
mod connect;
mod cq;
mod domain;
mod listener;
mod nic;
mod post;
mod qp;
mod region;
mod srq;
mod window;

pub use abi::{
    gpurdma_completion as Completion, gpurdma_gid_entry as GidEntry, gpurdma_nic_event as Event,
    gpurdma_nic_info as NicInfo, gpurdma_port_info as PortInfo, gpurdma_qp_attributes as Attributes,
    gpurdma_qp_capacity as Capacity, gpurdma_receive_request as ReceiveRequest,
    gpurdma_remote_region as RemoteRegion, gpurdma_route as Route, gpurdma_send_request as SendRequest,
    gpurdma_sge as Buffer,
};
pub use choice::{NicChoice, Provider, nic_names};
pub use cq::CompletionQueue;
pub use domain::{AddressHandle, Domain, XrcDomain};
pub use listener::Listener;
pub use nic::Nic;
pub use provider::{CqOptions, QpOptions, QpType, SrqOptions, VerbsApi};
pub use qp::{QueuePair, Queues};
pub use region::{Region, borrowed_span, check_pages_writable, zeroed_span};
pub use shm::{MappedRegion, anonymous_file, export_gpu_memory, host_id, socket, take_back};
pub use site::{NameList, SiteSettings};
pub use srq::SharedReceiveQueue;
pub use transition::{TransitionError, rule};
pub use verbs::attributes_from_raw;
pub use window::{Binding, Window};
pub use wire::{QpAddress, checksum};
pub use work::status_text;
