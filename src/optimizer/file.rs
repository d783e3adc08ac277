//! The file that holds an optimiser's weights and state.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxHashMap, FxHashSet};

use super::shard::{self, Content};
use super::{Optimizer, PREFIX, StepCounters, Weight, counter};
use crate::device::heap;
use crate::error::{Result, bail};
use crate::tensor::Archive;

/// For the names and the lists of each weight's tensors.
fn check_room(slots: &[Weight]) -> Result<()> {
    heap::check_room(slots.iter().map(|slot| 8 * slot.name.len() + (4 << 10)).sum(), 1)
}

impl Optimizer {
    /// Runs `work` on all that a file holds, by name.
    fn with_contents(&self, slots: &[Weight], work: impl FnOnce(&[Content]) -> Result<()>) -> Result<()> {
        let (StepCounters { updates, skipped, loss_scale, streak, .. }, rule) =
            (&self.counters, self.settings.rule);
        let scaling = [("loss_scale", loss_scale), ("streak", streak)]
            .into_iter()
            .filter(|_| self.settings.scaling.is_some());
        let counters = [("updates", updates), ("skipped", skipped)].into_iter().chain(scaling);
        let zero = counter(&self.context, 0.0)?;
        check_room(slots)?;
        let mut all: Vec<_> =
            counters.map(|(name, counter)| (format!("{PREFIX}{name}"), counter, None)).collect();
        for Weight { name, weights, has_state, shard, moments, master, count, .. } in slots {
            let part = shard.as_ref().map(|shard| (shard, *weights.shape()));
            let state = rule.moments().iter().zip(moments).chain([&"master"].into_iter().zip(master));
            all.extend(state.map(|(kind, tensor)| (format!("{PREFIX}{kind}.{name}"), tensor, part)));
            if *has_state && rule.counts_updates() {
                all.push((format!("{PREFIX}step.{name}"), count.as_ref().unwrap_or(&zero), None));
            }
            all.push((name.clone(), weights, None));
        }
        work(&all.iter().map(|(name, tensor, part)| (name.as_str(), *tensor, *part)).collect::<Vec<_>>())
    }

    pub fn save(&self, path: &Path, metadata: &[(&str, &str)]) -> Result<()> {
        self.with_contents(&self.slots.lock(), |contents| match &self.settings.group {
            Some(group) => shard::save(group, &self.context, path, contents, metadata),
            None => Archive::save(
                path,
                &contents.iter().map(|&(name, tensor, _)| (name, &**tensor)).collect::<Vec<_>>(),
                metadata,
            ),
        })
    }

    /// `slot` with room for the state that `archive` has for it, and with a count of its own.
    fn fitted(&self, mut slot: Weight, archive: &Archive) -> Result<Weight> {
        let rule = self.settings.rule;
        let is_stored = |kind: &&str| archive.entry(&format!("{PREFIX}{kind}.{}", slot.name)).is_ok();
        if slot.was_frozen && !rule.moments().iter().chain(&["master"]).any(is_stored) {
            (slot.shard, slot.moments, slot.master, slot.has_state) = (None, Vec::new(), None, false);
        } else if !slot.has_state {
            self.allocate_state(&mut slot)?;
        }
        slot.count =
            (slot.has_state && rule.counts_updates()).then(|| counter(&self.context, 0.0)).transpose()?;
        Ok(slot)
    }

    pub fn load(&self, archive: &Archive) -> Result<()> {
        let mut slots = self.slots.lock();
        check_room(&slots)?;
        // The next save would lose it.
        let added = FxHashSet::from_iter(slots.iter().map(|slot| slot.name.as_str()));
        if let Some(extra) = archive.names().find(|name| !name.starts_with(PREFIX) && !added.contains(name)) {
            bail!(
                InvalidArgument,
                "the file has the tensor \"{extra}\", which has not been added to this optimiser"
            );
        }
        let loaded =
            slots.iter().map(|slot| self.fitted(slot.clone(), archive)).collect::<Result<Vec<_>>>()?;
        self.with_contents(&loaded, |contents| {
            let parts = contents.iter().map(|&(name, tensor, part)| {
                (
                    name,
                    &**tensor,
                    part.map_or((*tensor.shape(), 0), |(shard, shape)| (shape, shard.elements.start)),
                )
            });
            archive.restore(&self.context, &parts.collect::<Vec<_>>())
        })?;
        (*slots, *self.compiled.lock()) = (loaded, None);
        slots.iter().try_for_each(|slot| slot.weights.set_grad(None))?;
        let updates = self.read(&self.counters.updates)? as u64;
        self.has_stepped.store(updates > 0, Relaxed);
        let mut shared = FxHashMap::from_iter([(updates, Arc::clone(&self.counters.updates))]);
        for count in slots.iter_mut().map(|slot| &mut slot.count) {
            let value = count.as_deref().map_or(Ok(0.0), |own| self.read(own))? as u64;
            *count =
                count.take().filter(|_| value > 0).map(|own| Arc::clone(shared.entry(value).or_insert(own)));
        }
        Ok(())
    }
}
