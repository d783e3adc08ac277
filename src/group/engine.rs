//! Which engine connects the ranks. All decide alike, from what all have said.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys;
use serde::{Deserialize, Serialize};

use super::buffer::BlockingCopier;
use super::channels::Channels;
use super::control::{Control, Member, address, name_ranks};
use super::local::{MAX_RANKS_FOR_GPU_RING, Mailboxes};
use super::mesh::Mesh;
use super::nccl::{self, Nccl};
use super::network::{Connections, EndpointTransport, HubTransport, Messenger, MpiTransport, OneSided};
use super::team;
use crate::device::{Device, cuda};
use crate::error::{Result, Status, bail, ensure};
use crate::rdma::Provider;
use crate::settings;
use crate::sync::wait::Deadline;
use crate::transfer::{Config, Endpoint, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Engine {
    QueuePairs,
    Nccl,
    Mpi,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::QueuePairs => "queue-pairs",
            Self::Nccl => "nccl",
            Self::Mpi => "mpi",
        }
    }

    pub fn from_environment() -> Result<Option<Self>> {
        let [pairs, nccl, mpi] =
            [Self::QueuePairs, Self::Nccl, Self::Mpi].map(|engine| (engine.name(), Some(engine)));
        let words = [("auto", None), pairs, nccl, mpi, ("queue_pairs", pairs.1), ("qp", pairs.1)];
        Ok(settings::choice("GPURDMA_ENGINE", &words)?.flatten())
    }
}

pub struct Choice {
    pub engine: Engine,
    /// What this rank reaches the others by, such as "shm+verbs", or "none".
    pub providers: String,
    pub reason: String,
    pub allows_threads: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Wishes {
    engine: Option<Engine>,
    transport: Option<Transport>,
    gpu: Option<[u8; 16]>,
}

fn gpu_id(gpu: &cuda::Gpu) -> Result<[u8; 16]> {
    let mut id = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the device came from the driver, and the output is live.
    cuda::check(unsafe { sys::cuDeviceGetUuid_v2(&mut id, gpu.raw()) }, "cuDeviceGetUuid")?;
    Ok(id.bytes.map(|byte| byte as u8))
}

/// Tells all ranks how an attempt went on each, and gives the first reason against.
fn obstacle<T>(control: &Control, attempt: &Result<T>) -> Result<Option<String>> {
    let reasons = control.all_gather(&attempt.as_ref().err().map(ToString::to_string))?;
    let failed: Vec<_> = (0..reasons.len()).filter(|&rank| reasons[rank].is_some()).collect();
    Ok(reasons.into_iter().flatten().next().map(|reason| format!("on {}: {reason}", name_ranks(&failed))))
}

/// The one transport that is asked for by name, for all pairs of ranks.
fn named_transport() -> Result<Option<Transport>> {
    let of_provider = |provider| if provider == Provider::Shm { Transport::Shm } else { Transport::Verbs };
    Ok(Transport::from_environment()?.or(Provider::from_environment()?.map(of_provider)))
}

/// What connects ranks that share no memory, if there are any, or else why nothing does.
type NetworkChoice = std::result::Result<Option<Transport>, String>;

struct Survey<'a> {
    control: &'a Arc<Control>,
    all: Vec<Wishes>,
    asked: Option<Engine>,
    transport: Option<Transport>,
}

impl<'a> Survey<'a> {
    fn take(control: &'a Arc<Control>, device: &'static Device, asked: Option<Engine>) -> Result<Self> {
        let (asked, transport) =
            (asked.map_or_else(Engine::from_environment, |asked| Ok(Some(asked)))?, named_transport()?);
        let all = control.all_gather(&Wishes {
            engine: asked,
            transport,
            gpu: device.gpu().map(gpu_id).transpose()?,
        })?;
        let describe = |wishes: &Wishes| {
            let (engine, provider) = (
                wishes.engine.map_or("auto", Engine::name),
                wishes.transport.map_or("auto", Transport::name),
            );
            format!("the engine {engine} and the provider {provider}")
        };
        if let Some(odd) = all.iter().position(|wishes| describe(wishes) != describe(&all[0])) {
            bail!(
                Mismatch,
                "rank 0 asks for {}, but rank {odd} for {}",
                describe(&all[0]),
                describe(&all[odd])
            );
        }
        Ok(Self { control, all, asked, transport })
    }

    fn is_on_one_host(&self) -> bool {
        (0..self.all.len()).all(|peer| self.control.shares_host(peer))
    }

    fn uses_mailboxes(&self) -> bool {
        self.all.len() > 1 && self.transport.is_none_or(|transport| transport == Transport::Shm)
    }

    fn against_nccl(&self) -> Result<Option<String>> {
        if let Some(rank) = self.all.iter().position(|wishes| wishes.gpu.is_none()) {
            return Ok(Some(format!("rank {rank} has no GPU")));
        }
        let is_shared = |&rank: &usize| self.all[..rank].iter().any(|lower| lower.gpu == self.all[rank].gpu);
        match (0..self.all.len()).find(is_shared) {
            // Whoever asks for it by name may have told NCCL that the ranks are on different hosts.
            Some(rank) if self.asked.is_none() => Ok(Some(format!("rank {rank} shares its GPU"))),
            _ => obstacle(self.control, &nccl::probe()),
        }
    }

    /// Where the endpoint listens. `None` leaves that to GPURDMA_LISTEN, or else is all interfaces.
    fn listen_address(&self) -> Result<Option<IpAddr>> {
        let ip_of = |member: &Member| member.standby.ip().to_canonical();
        if settings::text("GPURDMA_LISTEN").is_some() {
            return Ok(None);
        }
        if self.is_on_one_host() {
            return Ok(Some(Ipv4Addr::LOCALHOST.into()));
        }
        // The address by which this rank has met the others reaches them all.
        let (members, own) = (&self.control.members, ip_of(&self.control.members[self.control.rank]));
        let reaches_all = !own.is_unspecified()
            && (!own.is_loopback() || members.iter().all(|member| ip_of(member).is_loopback()));
        Ok(address::of_nccl_interface()?.or(reaches_all.then_some(own)))
    }

    /// `cards` are in place of the environment's.
    fn open_endpoint(&self, device: &'static Device, cards: Option<&str>) -> Result<Arc<Endpoint>> {
        let is_local = self.is_on_one_host() && self.uses_mailboxes();
        Endpoint::new(Config {
            name: self.control.rank.to_string(),
            transport: if is_local { Some(Transport::Shm) } else { self.transport },
            listen: self.listen_address()?.map(|ip| ip.to_string()),
            cards: cards.map(String::from),
            near: Some(device),
            timeout: Some(self.control.timeout),
            // The group finds lost ranks by itself.
            outage: Some(self.control.timeout),
            ..Config::default()
        })
    }

    /// Connections that can use `transport`, or why some rank has none. Cards that turn out useless are dropped from
    /// `endpoint`.
    fn try_transport(
        &self,
        transport: Transport,
        endpoint: &mut Result<Arc<Endpoint>>,
        device: &'static Device,
    ) -> Result<std::result::Result<Arc<Connections>, String>> {
        /// Longer than the outages that a group is meant to outlast.
        const PROBE_TIME: Duration = Duration::from_secs(15);
        let usable =
            endpoint.clone().and_then(|endpoint| endpoint.check_transport(transport).map(|()| endpoint));
        if let Some(reason) = obstacle(self.control, &usable)? {
            return Ok(Err(reason));
        }
        let connections = Connections::introduce(self.control, usable?)?;
        if transport != Transport::Verbs || self.transport.is_some() {
            return Ok(Ok(connections));
        }
        // On a rail-only network, a rank that may use only one card reaches no rank on another rail.
        let hosts = team::hosts(self.control.members.iter().map(|member| member.host_id));
        let deadline = Deadline::after(PROBE_TIME.min(self.control.timeout / 2));
        let reason =
            obstacle(self.control, &connections.probe(&witnesses(&hosts, self.control.rank), &deadline))?;
        if let Some(reason) = &reason {
            log::warn!("the group does not use its RDMA cards: {reason}");
            *endpoint = self.open_endpoint(device, Some("none"));
        }
        Ok(reason.map_or(Ok(connections), Err))
    }

    /// With `has_mpi` it does not turn to libfabric.
    fn find_network(
        &self,
        device: &'static Device,
        has_mpi: bool,
    ) -> Result<(NetworkChoice, Option<Arc<Connections>>)> {
        let mut endpoint = match self.open_endpoint(device, None) {
            Err(cause)
                if cause.status() != Status::Unavailable && self.transport != Some(Transport::Verbs) =>
            {
                return Err(cause);
            }
            opened => opened,
        };
        let candidates: &[_] = match self.transport {
            Some(Transport::Shm) if !self.is_on_one_host() => {
                return Ok((Err("shm was asked for, but the ranks are on several hosts".into()), None));
            }
            None | Some(Transport::Shm) if self.is_on_one_host() => &[Transport::Shm],
            Some(named) => &[named],
            None if has_mpi => &[Transport::Verbs],
            None => &[Transport::Verbs, Transport::Libfabric],
        };
        let mut reasons = Vec::new();
        for &transport in candidates {
            match self.try_transport(transport, &mut endpoint, device)? {
                Ok(connections) => {
                    return Ok((Ok(Some(transport).filter(|&it| it != Transport::Shm)), Some(connections)));
                }
                Err(reason) => reasons.push(format!("no {} {reason}", transport.name())),
            }
        }
        Ok((Err(reasons.join("; ")), None))
    }

    /// The engine, and the reason for it.
    fn decide(&self, reach: &NetworkChoice, has_mpi: bool) -> Result<(Engine, String)> {
        let against_nccl = match self.asked {
            Some(Engine::QueuePairs) => Some(String::new()),
            None if self.all.len() == 1 => Some("the group has one rank".into()),
            _ => self.against_nccl()?,
        };
        match (self.asked, against_nccl, reach) {
            (_, None, Err(reason)) if self.transport.is_some() => {
                bail!(Unavailable, "the provider asked for is not there: {reason}")
            }
            (asked, None, _) => {
                Ok((Engine::Nccl, asked.map_or("each rank has its own GPU", |_| BY_NAME).into()))
            }
            (Some(Engine::Nccl), Some(reason), _) => {
                bail!(Unavailable, "the engine nccl was asked for, but {reason}")
            }
            (Some(_), _, Ok(_)) => Ok((Engine::QueuePairs, BY_NAME.into())),
            (None, Some(reason), Ok(_)) => Ok((Engine::QueuePairs, format!("not NCCL: {reason}"))),
            (None, _, Err(reason)) if has_mpi && self.transport.is_none() => {
                Ok((Engine::Mpi, reason.clone()))
            }
            (Some(_), _, Err(reason)) => bail!(Unavailable, "queue pairs cannot connect the ranks: {reason}"),
            (None, Some(against_nccl), Err(reason)) => bail!(
                Unavailable,
                "no engine can connect the ranks. Hosts need an RDMA card or libfabric ({reason}). \
                 NCCL needs a GPU for each rank ({against_nccl}). For MPI, {NO_MPI}"
            ),
        }
    }
}

/// The ranks on the next host that `rank` tries to reach. If every rank reaches its own, all are on one network.
fn witnesses(hosts: &[Vec<usize>], rank: usize) -> Vec<usize> {
    let find = |(host, ranks): (usize, &Vec<usize>)| Some((host, ranks.iter().position(|&it| it == rank)?));
    let (host, place) = hosts.iter().enumerate().find_map(find).expect("each rank has a host");
    let next = &hosts[(host + 1) % hosts.len()];
    let mut ranks = vec![next[place % next.len()], next[(place + 1) % next.len()]];
    ranks.dedup();
    ranks
}

const BY_NAME: &str = "asked for by name";
const NO_MPI: &str = "make the group from a communicator, with gpurdma_mpi.h";

/// All ranks call it together.
pub fn connect(
    control: &Arc<Control>,
    device: &'static Device,
    asked: Option<Engine>,
    messenger: Option<Arc<dyn Messenger>>,
) -> Result<(Mesh, Choice)> {
    let (size, survey) = (control.size(), Survey::take(control, device, asked)?);
    let (mut connections, mut reach) = (None, Ok(None));
    let (engine, reason) = if survey.asked == Some(Engine::Mpi) {
        ensure!(messenger.is_some(), Unavailable, "the engine mpi was asked for; {NO_MPI}");
        (Engine::Mpi, BY_NAME.into())
    } else {
        if size > 1 || !matches!(survey.transport, None | Some(Transport::Shm)) {
            (reach, connections) = survey.find_network(device, messenger.is_some())?;
        }
        survey.decide(&reach, messenger.is_some())?
    };
    let nccl = (engine == Engine::Nccl).then(|| Nccl::connect(control, device)).transpose()?;

    let has_mailboxes = engine != Engine::Mpi && survey.uses_mailboxes();
    let mut mailboxes = if has_mailboxes { Mailboxes::connect(control)? } else { Mailboxes::none(size) };
    let all_have_gpus = survey.all.iter().all(|wishes| wishes.gpu.is_some());
    if engine == Engine::QueuePairs
        && has_mailboxes
        && survey.is_on_one_host()
        && all_have_gpus
        && size <= MAX_RANKS_FOR_GPU_RING
    {
        let is_one_gpu = survey.all.iter().all(|wishes| wishes.gpu == survey.all[0].gpu);
        mailboxes.add_gpu_ring(control, device, is_one_gpu)?;
    }
    let network = reach.clone().ok().flatten().filter(|_| size > 1);
    let providers: Vec<_> = (mailboxes.count() > 0)
        .then_some(Transport::Shm)
        .into_iter()
        .chain(network)
        .map(Transport::name)
        .collect();
    let providers = if providers.is_empty() { "none".into() } else { providers.join("+") };

    let mut channels =
        Channels::new(mailboxes, BlockingCopier::new(device, control.timeout)?, control.rank, size);
    let messenger = messenger.filter(|_| engine == Engine::Mpi);
    let allows_threads = messenger.as_ref().is_none_or(|messenger| messenger.allows_threads());
    if let Some(messenger) = messenger {
        channels.network = Some(Box::new(MpiTransport::new(messenger, control)));
    } else if let Some(connections) = connections.filter(|_| size > 1) {
        channels.one_sided = Some(OneSided::new(&connections, device, network));
        channels.network = network.map(|_| Box::new(EndpointTransport::new(&connections)) as _);
    } else if let Err(reason) = reach {
        log::warn!("messages and collectives on host memory pass through one rank, which is slow: {reason}");
        channels.network = Some(Box::new(HubTransport::new(control)));
    }
    Ok((Mesh::new(Arc::clone(control), channels, nccl), Choice { engine, providers, reason, allows_threads }))
}

#[cfg(test)]
#[test]
fn witnesses_link_all_ranks() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..200 {
        let size = random.usize(2..40);
        let hosts = team::hosts((0..size).map(|rank| if rank < 2 { rank } else { random.usize(..5) }));
        let mut networks: Vec<_> = (0..size).collect();
        for rank in 0..size {
            for peer in witnesses(&hosts, rank) {
                assert!(!hosts.iter().any(|host| host.contains(&rank) && host.contains(&peer)));
                let (old, new) = (networks[peer], networks[rank]);
                networks.iter_mut().filter(|network| **network == old).for_each(|network| *network = new);
            }
        }
        assert!(networks.iter().all(|&network| network == networks[0]), "{hosts:?}");
    }
}
