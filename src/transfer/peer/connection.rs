//! Connecting: dialling, agreeing on a transport, and reading the socket from then on.

use std::ops::Range;
use std::sync::Arc;

use super::{PeerState, Resources};
use crate::error::{Error, Result, bail, ensure, error};
use crate::transfer::Transport;
use crate::transfer::control::{CardInfo, ControlLink, ControlMessage, Dialer, Greeted};
use crate::transfer::network::Session;
use crate::transfer::shm::ShmChannel;

/// What carries the frames and the data.
pub enum Carrier {
    None,
    AwaitingSegment,
    Negotiating(Box<Negotiation>),
    Shm(ShmChannel),
    Network(Box<Session>),
}

/// Both sides go through the same transports in step, until their cards can connect.
pub struct Negotiation {
    /// The first is the one whose cards have been sent.
    transports: Vec<Transport>,
    cards: Result<Range<usize>>,
    is_dialer: bool,
    obstacles: Vec<String>,
}

impl PeerState {
    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    pub fn is_on_this_host(&self) -> bool {
        matches!(self.carrier, Carrier::Shm(_))
    }

    /// Whether frames and data can flow, and over every lane that works.
    pub fn is_settled(&self) -> bool {
        match &self.carrier {
            Carrier::Network(session) => session.is_settled(),
            other => matches!(other, Carrier::Shm(_)),
        }
    }

    pub fn is_dialling(&self) -> bool {
        self.wants_connection && self.dialer.is_some()
    }

    pub fn has_said_hello(&self) -> bool {
        self.dialer.as_ref().is_some_and(Dialer::has_said_hello)
    }

    pub fn want_connection(&mut self) {
        self.wants_connection = true;
    }

    pub fn dial(&mut self, resources: &Resources) -> Result<Option<Greeted>> {
        let Some(dialer) = self.dialer.as_mut().filter(|_| self.wants_connection) else { return Ok(None) };
        dialer.step(&resources.identity, &resources.poller, self.record.id, resources.config.outage())
    }

    pub fn connect(&mut self, greeted: Greeted, resources: &mut Resources) -> Result<()> {
        let Greeted { mut link, identity, is_dialer } = greeted;
        let (wishes, process) = ([resources.identity.transport, identity.transport], link.process);
        self.dialer = None;
        link.set_token(self.record.id);
        self.link = Some(link);
        self.is_same_process = identity.process == resources.identity.process;
        let is_possible = |&transport: &Transport| {
            wishes.iter().flatten().all(|&wish| wish == transport)
                && (transport != Transport::Shm || process.is_some())
        };
        let transports: Vec<_> = Transport::ALL.into_iter().filter(is_possible).collect();
        let [ours, theirs] = wishes.map(|wish| wish.map_or("auto", Transport::name));
        let place = if process.is_some() { "this" } else { "another" };
        ensure!(
            !transports.is_empty(),
            Mismatch,
            "the transport is {ours} here, and {theirs} at the peer on {place} host; set GPURDMA_TRANSPORT alike"
        );
        if transports[0] != Transport::Shm {
            self.offer_cards(
                Negotiation { transports, cards: Ok(0..0), is_dialer, obstacles: Vec::new() },
                resources,
            );
        } else if is_dialer {
            let file = ShmChannel::create_file()?;
            let channel = ShmChannel::new(&file, true, self.pid())?;
            self.link
                .as_mut()
                .expect("it has just connected")
                .send_with_file(&ControlMessage::Segment, Arc::new(file));
            self.start(Carrier::Shm(channel), resources)?;
        } else {
            self.carrier = Carrier::AwaitingSegment;
        }
        self.read_socket(resources)
    }

    /// Ends all that a card could still do for the peer in this side's memory.
    pub fn reset_lanes(&mut self, resources: &mut Resources) {
        if let Carrier::Network(session) = &mut self.carrier {
            session.reset(&mut resources.network);
            self.flush(resources);
        }
    }

    fn pid(&self) -> i32 {
        self.link.as_ref().and_then(|link| link.process).map_or(0, |process| process.pid)
    }

    fn offer_cards(&mut self, mut negotiation: Negotiation, resources: &mut Resources) {
        let (transport, ip) =
            (negotiation.transports[0], self.link.as_ref().expect("it is connected").local_ip());
        negotiation.cards = resources.network.open(transport, ip, &resources.config, &resources.poller);
        let cards = negotiation.cards.clone().map(|cards| resources.network.describe(cards));
        self.tell(&ControlMessage::Cards(transport, cards.map_err(|cause| cause.to_string())));
        self.carrier = Carrier::Negotiating(Box::new(negotiation));
    }

    fn compare_cards(
        &mut self,
        mut negotiation: Negotiation,
        theirs: std::result::Result<Vec<CardInfo>, String>,
        resources: &mut Resources,
    ) -> Result<()> {
        let transport = negotiation.transports.remove(0);
        let obstacle = match (negotiation.cards.clone(), theirs) {
            (Err(cause), _) => cause.to_string(),
            (_, Err(why)) => format!("at the peer: {why}"),
            (Ok(ours), Ok(theirs)) => {
                let (owner, is_dialer) = (resources.new_ids(Session::IDS), negotiation.is_dialer);
                match Session::new(
                    transport,
                    ours,
                    &theirs,
                    is_dialer,
                    self.record.id,
                    owner,
                    &resources.network,
                )? {
                    Some(mut session) => {
                        session.obstacles = negotiation.obstacles;
                        session.duplex_window = self
                            .link
                            .as_ref()
                            .filter(|_| session.is_tcp(&resources.network))
                            .and_then(ControlLink::round_trip)
                            .and_then(super::slices::duplex_window);
                        return self.start(Carrier::Network(Box::new(session)), resources);
                    }
                    None => {
                        let links: Vec<_> = theirs.into_iter().map(|card| card.link).collect();
                        format!("the peer's cards use another link ({})", links.join(", "))
                    }
                }
            }
        };
        negotiation.obstacles.push(format!("not {}: {obstacle}", transport.name()));
        ensure!(
            !negotiation.transports.is_empty(),
            Unavailable,
            "no transport reaches it ({})",
            negotiation.obstacles.join("; ")
        );
        self.offer_cards(negotiation, resources);
        Ok(())
    }

    fn start(&mut self, carrier: Carrier, resources: &mut Resources) -> Result<()> {
        self.carrier = carrier;
        match &mut self.carrier {
            Carrier::Network(session) => {
                let way = [&[session.transport.name().into()], &session.obstacles[..]].concat().join("; ");
                log::info!("the peer {:?} is reached by {way}", self.record.name);
                // Some registrations need their lane, so the offers go ahead of the requests to open.
                session.maintain(resources.now, resources.config.outage(), &mut resources.network)?;
                self.flush(resources);
            }
            _ => log::info!("the peer {:?} is reached by shared memory", self.record.name),
        }
        self.ask_for_remotes();
        Ok(())
    }

    pub fn read_socket(&mut self, resources: &mut Resources) -> Result<()> {
        while let Some(message) = self.link.as_mut().map_or(Ok(None), |link| link.receive())? {
            self.hear(message, resources)?;
        }
        Ok(())
    }

    fn hear(&mut self, message: ControlMessage, resources: &mut Resources) -> Result<()> {
        let out_of_turn = || -> Error { error!(Format, "it sent a message out of turn") };
        match (message, &mut self.carrier) {
            (ControlMessage::Goodbye(why), _) => bail!(PeerLost, "it has hung up, saying: {why}"),
            (ControlMessage::Received(count), _) => self.frames.confirm(count, resources),
            (ControlMessage::Segment, Carrier::AwaitingSegment) => {
                let file = self.link.as_mut().expect("it is connected").take_file()?;
                self.start(Carrier::Shm(ShmChannel::new(&file, false, self.pid())?), resources)?;
            }
            (ControlMessage::Cards(transport, theirs), Carrier::Negotiating(ours))
                if ours.transports[0] == transport =>
            {
                if let Carrier::Negotiating(negotiation) = std::mem::replace(&mut self.carrier, Carrier::None)
                {
                    self.compare_cards(*negotiation, theirs, resources)?;
                }
            }
            (_, Carrier::None | Carrier::AwaitingSegment | Carrier::Negotiating(_)) => {
                return Err(out_of_turn());
            }
            (ControlMessage::Wake, _) => {}
            (ControlMessage::Open { remote, name }, _) => self.grant(remote, &name, resources)?,
            (ControlMessage::Close { remote }, _) => {
                let publication = self.grants.remove(&remote).ok_or_else(out_of_turn)?;
                resources.publications.release(publication, self.record.id, remote);
            }
            (ControlMessage::Granted { remote, grant }, _) => self.accept_grant(remote, grant, resources)?,
            (ControlMessage::Unpublished { remote }, _) => self.refuse_remote(remote, None, resources),
            (ControlMessage::Denied { remote, why }, _) => self.refuse_remote(remote, Some(why), resources),
            (ControlMessage::Revoke { remote }, _) => self.hear_revocation(remote, resources),
            (message, Carrier::Network(session)) => {
                let fenced = session.hear(message, &mut resources.network)?;
                fenced.into_iter().for_each(|lane| self.retry_slices(lane, resources));
            }
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }
}
