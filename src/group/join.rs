//! Making a group: from the launcher's environment, through the caller's all-gather, or from survivors.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::collective::Workspace;
use super::control::rendezvous::{self, Met, Rendezvous};
use super::control::{Control, Secret, address};
use super::launcher::{self, LaunchInfo};
use super::team::Team;
use super::{Engine, Group, GroupCore, Messenger, engine};
use crate::device::{Device, DeviceKind, Stream, cuda};
use crate::error::{Result, Status, bail, ensure};
use crate::os::fork::Uninherited;
use crate::settings;
use crate::sync::spin_lock::SpinLock;
use crate::sync::threads;
use crate::sync::wait::Deadline;
use crate::tensor::Context;

#[derive(Clone)]
pub struct GroupOptions {
    /// Without it, the group makes one on `device`.
    pub context: Option<Arc<Context>>,
    pub device: Option<DeviceKind>,
    pub engine: Option<Engine>,
    pub timeout: Duration,
    /// In place of the environment's.
    pub address: Option<String>,
    pub port: Option<u16>,
    pub token: Option<String>,
    pub checks_nccl_calls: bool,
}

/// Fills the second slice with every rank's first.
pub type AllGather<'a> = &'a dyn Fn(&[u8], &mut [u8]) -> Result<()>;

/// Ranks that the caller has already connected.
pub struct Bootstrap<'a> {
    pub rank: usize,
    pub size: usize,
    pub all_gather: AllGather<'a>,
    pub messenger: Option<Arc<dyn Messenger>>,
}

/// Where rank 0 listens.
#[derive(Clone, Serialize, Deserialize)]
enum Venue {
    Address(SocketAddr),
    /// On all its addresses, of which each rank has to look up one.
    Name(String, u16),
}

impl Bootstrap<'_> {
    /// Fixed for good, like the place of the version, so that other versions are told apart.
    const RECORD: usize = 512;

    fn all_gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let (mut own, mut all) = ([0; Self::RECORD], vec![0; Self::RECORD * self.size]);
        postcard::to_slice(&(super::control::VERSION, value), &mut own).expect("a record that fits");
        (self.all_gather)(&own, &mut all)?;
        ensure!(
            all[self.rank * Self::RECORD..][..Self::RECORD] == own,
            Callback,
            "the all-gather did not put this rank's bytes at place {}",
            self.rank
        );
        let decode = |(rank, record): (usize, &[u8])| match postcard::from_bytes(record) {
            Ok((super::control::VERSION, value)) => Ok(value),
            _ => bail!(
                Mismatch,
                "the all-gather gave bytes of another version of the library, or garbage, for rank {rank}"
            ),
        };
        all.chunks(Self::RECORD).enumerate().map(decode).collect()
    }

    /// Rank 0 can tell the others any address, so it takes the first that is its own and that they can reach.
    fn listen(options: &GroupOptions, on_one_host: bool) -> Result<(Uninherited<TcpListener>, Venue)> {
        let (port, own_name) = (options.port.unwrap_or(0), rendezvous::host_name()?);
        let loopback = on_one_host.then(|| "127.0.0.1".into());
        let given = options.address.clone().or(loopback).or_else(|| settings::text("MASTER_ADDR"));
        given.as_deref().map(address::check).transpose()?;
        // A name that stands for loopback here is this host's, and means a better address elsewhere.
        let mut alias = None;
        for host in given.iter().chain([&own_name]) {
            if let Some(listener) = address::listen(host, port)? {
                let address = address::of_listener(&listener)?;
                if on_one_host || address::fixed(host).is_some() || !address.ip().is_loopback() {
                    return Ok((listener, Venue::Address(address)));
                }
                alias.get_or_insert(host);
            }
        }
        let listener = address::listen_everywhere(port)?;
        let name = alias.or(given.as_ref()).unwrap_or(&own_name).chars().take(255).collect();
        address::of_listener(&listener).map(|address| (listener, Venue::Name(name, address.port())))
    }

    /// A rank that cannot join still takes part in the first all-gather, where the others would wait for it.
    fn meet(&self, options: &Result<GroupOptions>) -> Result<Met> {
        let own =
            options.as_ref().map_err(Clone::clone).and_then(|options| Ok((options, rendezvous::host_id()?)));
        let hosts = self.all_gather(&own.as_ref().ok().map(|&(_, host)| host));
        let ((options, _), hosts) = (own?, hosts?);
        if let Some(rank) = hosts.iter().position(Option::is_none) {
            bail!(PeerLost, "rank {rank} cannot join; its own error says why");
        }
        let invite = || {
            let (listener, venue) = Self::listen(options, hosts.iter().all(|&host| host == hosts[0]))?;
            rendezvous::random_secret().map(|token| (listener, venue, token))
        };
        let own = (self.rank == 0).then(invite);
        let invitation = own.as_ref().map(|own| match own {
            Ok((_, venue, token)) => Ok((venue.clone(), *token)),
            Err(cause) => Err(cause
                .to_string()
                .chars()
                .take(Self::RECORD / 5 * 2)
                .filter(char::is_ascii)
                .collect::<String>()),
        });
        let invitations: Vec<Option<std::result::Result<(Venue, Secret), String>>> =
            self.all_gather(&invitation)?;
        let listener = own.transpose()?.map(|(listener, ..)| listener);
        let (venue, token) = match invitations.into_iter().next().flatten() {
            Some(Ok(invitation)) => invitation,
            Some(Err(cause)) => bail!(InvalidArgument, "on rank 0: {cause}"),
            None => bail!(Mismatch, "no process has rank 0"),
        };
        let rendezvous = Rendezvous {
            token: &token,
            rank: self.rank,
            size: self.size,
            deadline: Deadline::after(options.timeout),
        };
        match (listener, venue) {
            (Some(listener), _) => rendezvous.host(&listener, None),
            (None, Venue::Address(address)) => rendezvous.accept_invitation(address),
            (None, Venue::Name(name, port)) => rendezvous.find(&[name], port),
        }
    }
}

impl Group {
    pub fn join(options: GroupOptions) -> Result<Self> {
        let given = |name: &str| options.address.clone().filter(|_| name == "MASTER_ADDR");
        let launch = LaunchInfo::read(|name| given(name).or_else(|| settings::text(name)))?;
        let LaunchInfo { rank, size, .. } = launch;
        let met = if size == 1 {
            Met::alone()?
        } else {
            let Some(host) = launch.hosts.first() else {
                bail!(
                    InvalidArgument,
                    "this is rank {rank} of {size}, but nothing says where rank 0 is; set MASTER_ADDR to its host, 127.0.0.1 if all ranks are here"
                );
            };
            address::check(host)?;
            let (port, token) =
                (options.port.unwrap_or(launch.port), options.token.as_ref().unwrap_or(&launch.token));
            let rendezvous = Rendezvous {
                token: token.as_bytes(),
                rank,
                size,
                deadline: Deadline::after(options.timeout),
            };
            if rank == 0 {
                rendezvous.gather(host, port, launch.is_spread)
            } else {
                rendezvous.find(&launch.hosts, port)
            }?
        };
        Self::form(met, options, launch.launcher, launch.local_rank, None)
    }

    pub fn bootstrap(options: Result<GroupOptions>, bootstrap: Bootstrap) -> Result<Self> {
        launcher::check_place(bootstrap.rank, "rank", bootstrap.size, "size")?;
        let met = if bootstrap.size == 1 { Met::alone() } else { bootstrap.meet(&options) }?;
        // A communicator may hold only some of a host's processes, each of which keeps its GPU.
        let local_rank = LaunchInfo::read(settings::text)
            .ok()
            .filter(|launch| launch.size > 1)
            .and_then(|launch| launch.local_rank);
        Self::form(met, options?, "all-gather", local_rank, bootstrap.messenger)
    }

    /// A new group of the ranks that are not lost and make this call too, on the same context.
    pub fn shrink(&self) -> Result<Self> {
        ensure!(
            self.choice().engine != Engine::Mpi,
            Unsupported,
            "MPI cannot go on without a rank; make a group from a new communicator"
        );
        ensure!(
            self.team.id == 0,
            Unsupported,
            "a subgroup does not shrink; shrink the whole group, and split it again"
        );
        let (old, options) = (
            &self.mesh().control,
            GroupOptions { context: Some(Arc::clone(&self.context)), ..self.shared.options.clone() },
        );
        let mut control = Control::start(old.meet_survivors()?, options.timeout)?;
        self.mesh().wake();
        // Only a group that a host of `old` has gathered is known to have no rival.
        let mut is_settled = true;
        loop {
            let met = match Self::set_up(&control, options.clone(), self.launcher(), None, None) {
                Ok(group) if is_settled => return Ok(group),
                Ok(group) => {
                    let former: Vec<_> = control.members.iter().map(|member| member.rank).collect();
                    return old.settle(&former).map(|()| group);
                }
                // Another rank has gone meanwhile.
                Err(cause) if cause.status() == Status::PeerLost => {
                    let is_smaller = |met: &Met| met.members.len() < control.size();
                    control.meet_survivors().ok().filter(is_smaller).ok_or(cause)
                }
                Err(cause) => Err(cause),
            };
            control.close();
            let mut met = met?;
            met.members.iter_mut().for_each(|member| member.rank = control.members[member.rank].rank);
            (control, is_settled) = (Control::start(met, options.timeout)?, false);
        }
    }

    fn form(
        met: Met,
        options: GroupOptions,
        launcher: &'static str,
        gpu_rank: Option<usize>,
        messenger: Option<Arc<dyn Messenger>>,
    ) -> Result<Self> {
        let control = Control::start(met, options.timeout)?;
        Self::set_up(&control, options, launcher, gpu_rank, messenger).inspect_err(|_| control.close())
    }

    /// `gpu_rank` is the launcher's local rank, which also counts processes outside the group.
    fn set_up(
        control: &Arc<Control>,
        options: GroupOptions,
        launcher: &'static str,
        gpu_rank: Option<usize>,
        messenger: Option<Arc<dyn Messenger>>,
    ) -> Result<Self> {
        let set_up = || {
            let local_rank = (0..control.rank).filter(|&rank| control.shares_host(rank)).count();
            let context = options
                .context
                .clone()
                .map_or_else(|| make_context(&options, gpu_rank.unwrap_or(local_rank)), Ok)?;
            let workspace = Arc::new(SpinLock::new(Workspace::new(context.device())?));
            let (mesh, choice) = engine::connect(control, context.device(), options.engine, messenger)?;
            let mut team = Team::new(0, (0..control.size()).collect(), control, mesh.has_mailboxes());
            team.communicator = mesh.nccl.as_ref().map(|nccl| Arc::clone(&nccl.world));
            let jobs = choice
                .allows_threads
                .then(|| Stream::new(Device::cpu(), context.stream().timeout()))
                .transpose()?;
            // So that no rank goes on, and perhaps leaves, while another is failing to set up.
            control.all_gather(&())?;
            let (mesh, rank) = (Arc::new(mesh), control.rank);
            let shared = Arc::clone(&mesh);
            let progress = choice
                .allows_threads
                .then(|| threads::spawn("gpurdma-group", move || shared.make_progress()))
                .transpose()?;
            progress.iter().for_each(|progress| _ = mesh.progress_thread.set(progress.thread().clone()));
            let described = Arc::downgrade(&mesh);
            let _ = control.describe.set(Box::new(move || described.upgrade()?.activity()));
            log::info!(
                "rank {rank} of {} uses {} ({}): {}",
                control.size(),
                choice.engine.name(),
                choice.providers,
                choice.reason
            );
            let (windows, last_team) = Default::default();
            let shared =
                GroupCore { choice, launcher, options, mesh, workspace, jobs, windows, last_team, progress };
            Ok(Self { context, team: Arc::new(team), shared: Arc::new(shared) })
        };
        set_up().map_err(|cause| control.fail_set_up(cause))
    }
}

fn make_context(options: &GroupOptions, local_rank: usize) -> Result<Arc<Context>> {
    let (device, reason) = match Device::choose_kind(options.device)? {
        (DeviceKind::Cpu, reason) => (Device::cpu(), reason),
        (DeviceKind::Cuda, reason) => (Device::cuda(local_rank % cuda::device_count()?)?, reason),
    };
    // Longer than the group's, so that a stream behind a collective sees that fail rather than time out itself.
    let timeout = options.timeout.saturating_mul(2).max(settings::default_timeout()?);
    Ok(Context::new(Stream::new(device, timeout)?, reason))
}
