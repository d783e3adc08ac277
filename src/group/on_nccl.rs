//! Handing a collective to NCCL, before or after the ranks have compared their calls.

use std::sync::Arc;

use super::collective::{Collective, CollectiveRun, Comparison, Signature};
use super::nccl::{NcclCall, Standing};
use super::p2p::Outcome;
use super::request::RequestState;
use super::{Group, Request};
use crate::device::Stream;
use crate::error::Result;

impl Group {
    /// Whether NCCL runs it. A call that this rank alone may have refused needs the others to hear of that.
    #[inline]
    pub(super) fn goes_to_nccl(&self, collective: &Collective) -> Result<bool> {
        let uses_nccl = self.team.communicator.is_some() && collective.is_on_gpu();
        if self.size() == 1 || (uses_nccl && !self.checks_on_nccl(collective)) {
            self.prepare(|| collective.refusal(self.rank()).map_or(Ok(()), Err))?;
        }
        Ok(uses_nccl)
    }

    /// A rank with nothing to send or receive in an uneven collective cannot know that the others use NCCL.
    fn checks_on_nccl(&self, collective: &Collective) -> bool {
        self.shared.options.checks_nccl_calls || collective.is_uneven()
    }

    /// With `jobs` the ranks may compare their calls there, while NCCL starts early. NCCL is always called on this
    /// thread, so that its launches keep their order with the program's own.
    pub(super) fn start_on_nccl(
        self: &Arc<Self>,
        collective: &Collective,
        jobs: Option<&Arc<Stream>>,
    ) -> Result<Request> {
        let (mesh, team) = (self.mesh(), &*self.team);
        let (nccl, communicator) =
            mesh.nccl.as_ref().zip(team.communicator.as_ref()).expect("the engine is NCCL");
        let is_checked = self.checks_on_nccl(collective) && self.size() > 1;
        // The library's own calls follow a comparison, so the ranks are in step and a backup would only cost time.
        let ahead = jobs.filter(|_| is_checked && !collective.is_disposable);
        let ahead = ahead.and_then(|jobs| Some((jobs, nccl.early_start(communicator, collective)?)));
        let start = self.prepare(|| {
            ahead.is_none().then(|| self.shared.wait_for_jobs()).transpose()?;
            self.fence_stream()
        })?;
        let call = self.number_call()?;
        let launch = |given: &Collective, standing| {
            let (signature, outcome) = (Signature::of(collective, team, call), Outcome::default());
            let call = NcclCall { signature, need: team.need(call, None), outcome: Arc::clone(&outcome) };
            let fence = nccl.run(communicator, given, (call, standing), &start);
            mesh.wake();
            let fence = fence.map_err(|cause| mesh.control.fail_here(cause))?;
            Ok(Request::new(self, RequestState::Nccl(fence, outcome)))
        };
        if let Some((jobs, early_start)) = ahead {
            let compare = |run: CollectiveRun| run.compare(true)?.verdict;
            let (_, verdict) = self.push_job(jobs, (collective, call), &[], || Ok(()), compare)?;
            return launch(collective, Standing::Ahead(early_start, verdict));
        }
        let mut workspace = self.shared.workspace.lock();
        if !is_checked {
            return launch(collective, Standing::Settled);
        }
        match CollectiveRun::new(mesh, team, &mut workspace, collective, call).compare(false)? {
            Comparison { verdict, has_started: false } => {
                verdict.and_then(|()| launch(collective, Standing::Settled))
            }
            Comparison { verdict: Ok(()), .. } => launch(collective, Standing::Voting { accepts: true }),
            Comparison { verdict: Err(refusal), .. } => {
                let stand_in = nccl.stand_in(communicator, collective);
                let stand_in = stand_in.map_err(|cause| mesh.control.fail_here(cause))?;
                launch(&stand_in, Standing::Voting { accepts: false })?.finish().and(Err(refusal))
            }
        }
    }
}
