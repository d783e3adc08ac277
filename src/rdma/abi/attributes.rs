//! The states and attributes of a queue pair.

/// New or reset. It takes no requests.
pub const GPURDMA_QP_RESET: u32 = 0;
/// Takes receives, and delivers nothing yet.
pub const GPURDMA_QP_INIT: u32 = 1;
/// Ready to receive.
pub const GPURDMA_QP_RTR: u32 = 2;
/// Ready to send.
pub const GPURDMA_QP_RTS: u32 = 3;
/// Finishes the sends that it has begun, and holds new ones back.
pub const GPURDMA_QP_SQD: u32 = 4;
/// A send failed on an unreliable queue pair. Sends are flushed; receives go on.
pub const GPURDMA_QP_SQE: u32 = 5;
/// Failed. All requests are flushed.
pub const GPURDMA_QP_ERR: u32 = 6;

/// `state`.
pub const GPURDMA_ATTR_STATE: u32 = 0x1;
/// `current_state`.
pub const GPURDMA_ATTR_CURRENT_STATE: u32 = 0x2;
/// `notify_drained`.
pub const GPURDMA_ATTR_NOTIFY_DRAINED: u32 = 0x4;
/// `access`.
pub const GPURDMA_ATTR_ACCESS: u32 = 0x8;
/// `pkey_index`.
pub const GPURDMA_ATTR_PKEY_INDEX: u32 = 0x10;
/// `port`.
pub const GPURDMA_ATTR_PORT: u32 = 0x20;
/// `qkey`.
pub const GPURDMA_ATTR_QKEY: u32 = 0x40;
/// `route` (IBV_QP_AV).
pub const GPURDMA_ATTR_ROUTE: u32 = 0x80;
/// `path_mtu`.
pub const GPURDMA_ATTR_PATH_MTU: u32 = 0x100;
/// `timeout`.
pub const GPURDMA_ATTR_TIMEOUT: u32 = 0x200;
/// `retry_count`.
pub const GPURDMA_ATTR_RETRY_COUNT: u32 = 0x400;
/// `rnr_retry`.
pub const GPURDMA_ATTR_RNR_RETRY: u32 = 0x800;
/// `rq_psn`.
pub const GPURDMA_ATTR_RQ_PSN: u32 = 0x1000;
/// `max_rd_atomic`.
pub const GPURDMA_ATTR_MAX_RD_ATOMIC: u32 = 0x2000;
/// `alt_route`, `alt_pkey_index`, `alt_port` and `alt_timeout`.
pub const GPURDMA_ATTR_ALT_PATH: u32 = 0x4000;
/// `min_rnr_timer`.
pub const GPURDMA_ATTR_MIN_RNR_TIMER: u32 = 0x8000;
/// `sq_psn`.
pub const GPURDMA_ATTR_SQ_PSN: u32 = 0x10000;
/// `max_dest_rd_atomic`.
pub const GPURDMA_ATTR_MAX_DEST_RD_ATOMIC: u32 = 0x20000;
/// `migration_state`.
pub const GPURDMA_ATTR_MIGRATION_STATE: u32 = 0x40000;
/// `capacity`. Linux allows it in no transition.
pub const GPURDMA_ATTR_CAPACITY: u32 = 0x80000;
/// `dest_qp_number`.
pub const GPURDMA_ATTR_DEST_QP_NUMBER: u32 = 0x100000;
/// `rate_limit`.
pub const GPURDMA_ATTR_RATE_LIMIT: u32 = 0x2000000;
/// Every attribute, for queries.
pub const GPURDMA_ATTR_ALL: u32 = 0x21fffff;

/// The way to a peer's port, as in `struct ibv_ah_attr`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gpurdma_route {
    /// The destination. All zeros routes by `lid` alone, which only InfiniBand can.
    pub gid: [u8; 16],
    /// The local port.
    pub port: u32,
    /// The source's place in that port's GID table.
    pub source_gid_index: u32,
    /// The destination on InfiniBand.
    pub lid: u32,
    /// 0 to 15.
    pub service_level: u32,
    /// The low bits of the source LID.
    pub source_path_bits: u32,
    /// An `enum ibv_rate`. 0 is the port's.
    pub static_rate: u32,
    /// 20 bits.
    pub flow_label: u32,
    /// 0 to 255. RoCE v2 uses it as the time to live.
    pub hop_limit: u32,
    /// 0 to 255. RoCE v2 uses it as the DSCP and ECN byte.
    pub traffic_class: u32,
    /// Zero.
    pub reserved: u32,
}

/// The sizes of a queue pair.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gpurdma_qp_capacity {
    /// Send requests in flight.
    pub send_depth: u32,
    /// Receives in flight.
    pub receive_depth: u32,
    /// Buffers in a send request.
    pub max_send_buffers: u32,
    /// Buffers in a receive.
    pub max_receive_buffers: u32,
    /// Bytes of inline data.
    pub max_inline: u32,
}

/// All of `struct ibv_qp_attr`, in fields wide enough that a value out of range is refused, not cut.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct gpurdma_qp_attributes {
    /// sizeof this struct.
    pub struct_size: usize,
    /// The GPURDMA_ATTR_* flags of the fields that count.
    pub mask: u32,
    /// GPURDMA_QP_RESET to GPURDMA_QP_ERR.
    pub state: u32,
    /// The state to assume that it is in.
    pub current_state: u32,
    /// 1 asks for GPURDMA_EVENT_SQ_DRAINED.
    pub notify_drained: u32,
    /// In answers: 1 while a queue pair in SQD is still sending.
    pub draining: u32,
    /// The GPURDMA_ACCESS_REMOTE_* rights of the peer.
    pub access: u32,
    /// The partition key's index.
    pub pkey_index: u32,
    /// The local port, from 1.
    pub port: u32,
    /// UD: what datagrams must carry.
    pub qkey: u32,
    /// In bytes: 256, 512, 1024, 2048 or 4096.
    pub path_mtu: u32,
    /// A packet is sent again after 4.096 us times 2 to this power. 0 to 31; 0 is never.
    pub timeout: u32,
    /// How often. 0 to 7.
    pub retry_count: u32,
    /// How often a message that found no receive is sent again. 0 to 7; 7 is for ever.
    pub rnr_retry: u32,
    /// The pause that this side asks for in between. 1 (0.01 ms) to 31 (491 ms); 0 is 655 ms.
    pub min_rnr_timer: u32,
    /// The peer's first packet number, 24 bits.
    pub rq_psn: u32,
    /// This side's first packet number, 24 bits.
    pub sq_psn: u32,
    /// The peer's queue pair, 24 bits.
    pub dest_qp_number: u32,
    /// This side's reads and atomics in flight.
    pub max_rd_atomic: u32,
    /// The peer's reads and atomics in flight.
    pub max_dest_rd_atomic: u32,
    /// 0 migrated, 1 rearm, 2 armed.
    pub migration_state: u32,
    /// Raw packet: kilobits a second.
    pub rate_limit: u32,
    /// The alternate path's partition key index.
    pub alt_pkey_index: u32,
    /// The alternate path's port.
    pub alt_port: u32,
    /// The alternate path's `timeout`.
    pub alt_timeout: u32,
    /// The way to the peer.
    pub route: gpurdma_route,
    /// The alternate way.
    pub alt_route: gpurdma_route,
    /// In answers: the sizes granted.
    pub capacity: gpurdma_qp_capacity,
    /// Zero.
    pub reserved: u32,
}
