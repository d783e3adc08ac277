//! An endpoint's address: who it is, where it listens, and the secret that lets a peer in.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::MAX_NAME_BYTES;
use crate::error::{Result, ensure, error};
use crate::rdma::checksum;

const TAG: &[u8] = b"GRT";
pub const VERSION: u8 = 1;

pub type Random = [u8; 16];

pub fn random() -> Result<Random> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| error!(Io, "cannot get random bytes: {cause}"))?;
    Ok(bytes)
}

pub fn check_name(name: &str, what: &str) -> Result<()> {
    let len = name.len();
    ensure!(len <= MAX_NAME_BYTES, Limit, "{what} has {len} bytes, and the limit is {MAX_NAME_BYTES}");
    ensure!(len > 0 && !name.contains('\0'), InvalidArgument, "{what} is empty, or has a NUL in it");
    Ok(())
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndpointAddress {
    pub(super) name: String,
    /// Tells an endpoint from its successor of the same name.
    pub(super) incarnation: Random,
    pub(super) secret: Random,
    /// Equal where shared memory works.
    pub(super) host: u64,
    pub(super) port: u16,
    pub(super) interfaces: Vec<IpAddr>,
}

impl EndpointAddress {
    pub const BYTES: usize = 256;
    /// For seven IPv6 addresses or 23 of IPv4, each after its family.
    const INTERFACE_BYTES: usize = 7 * 17;

    /// How many of `interfaces` an address has room for.
    pub(super) fn room_for(interfaces: &[IpAddr]) -> usize {
        let ends = interfaces.iter().scan(0, |end, ip| {
            *end += if ip.is_ipv4() { 5 } else { 17 };
            Some(*end)
        });
        ends.take_while(|&end| end <= Self::INTERFACE_BYTES).count()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// 0 if it listens on no network.
    pub fn port(&self) -> u16 {
        self.port
    }

    pub(super) fn socket_name(&self) -> String {
        format!("gpurdma-endpoint-{:032x}", u128::from_be_bytes(self.incarnation))
    }

    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let (body, sum) = bytes.split_at_mut(Self::BYTES - 4);
        body[..3].copy_from_slice(TAG);
        body[3] = VERSION;
        postcard::to_slice(self, &mut body[4..]).expect("the limits on its fields make it fit");
        sum.copy_from_slice(&checksum(body));
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        ensure!(
            bytes.len() == Self::BYTES && bytes.starts_with(TAG),
            Format,
            "these bytes are not an endpoint's address; was it exported, and carried whole?"
        );
        let (body, sum) = bytes.split_at(Self::BYTES - 4);
        ensure!(
            body[3] == VERSION,
            Mismatch,
            "the address has format version {}, and this library reads {VERSION}; use one release on both sides",
            body[3]
        );
        let is_sound = |address: &Self| {
            sum == checksum(body)
                && address.interfaces.len() == Self::room_for(&address.interfaces)
                && check_name(&address.name, "").is_ok()
        };
        let address = postcard::from_bytes(&body[4..]).ok().filter(is_sound);
        address.ok_or_else(|| error!(Format, "the endpoint's address was damaged on its way"))
    }
}

#[cfg(test)]
#[test]
fn the_longest_address_fits_and_any_flipped_bit_is_refused() {
    let address = EndpointAddress {
        name: "n".repeat(MAX_NAME_BYTES),
        incarnation: [1; 16],
        secret: [2; 16],
        host: u64::MAX,
        port: u16::MAX,
        interfaces: vec![[0xff_u8; 16].into(); 7],
    };
    let many = EndpointAddress { interfaces: vec![[0xff_u8; 4].into(); 23], ..address.clone() };
    assert_eq!(EndpointAddress::from_bytes(&many.to_bytes()).unwrap(), many);
    assert_eq!(EndpointAddress::room_for(&[many.interfaces.clone(), many.interfaces].concat()), 23);
    let bytes = address.to_bytes();
    assert_eq!(EndpointAddress::from_bytes(&bytes).unwrap(), address);
    for bit in 0..8 * bytes.len() {
        let mut flipped = bytes;
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(EndpointAddress::from_bytes(&flipped).is_err());
    }
}
