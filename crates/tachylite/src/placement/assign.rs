//! The first choice of a target for each instruction.

use tachylite_ir::{Error, Op, Result, ValueId, error};

use super::Placer;
use super::graph::{Graph, Wish};
use super::weights::bytes_of;
use crate::Reason;
use crate::site::Role;

/// Where an instruction runs, and why.
#[derive(Clone)]
pub(super) struct Choice {
    pub site: usize,
    pub reason: Reason,
    /// The site that it would have run on, and why it could not.
    pub refusal: Option<(usize, Error)>,
}

/// A choice for each instruction that is [work](super::graph::Part::Work), by position.
pub(super) type Choices = Vec<Option<Choice>>;

impl Placer<'_> {
    pub(super) fn assign(&mut self, graph: &Graph) -> Result<Choices> {
        let mut choices: Choices = vec![None; graph.module.len()];
        for value in graph.work() {
            let choice = (self.choose(graph, value, &choices))
                .map_err(|error| error.context(graph.describe(value)))?;
            for constant in graph.weights(value) {
                self.committed.add(choice.site, constant);
            }
            choices[value.index()] = Some(choice);
        }
        Ok(choices)
    }

    fn choose(&mut self, graph: &Graph, value: ValueId, choices: &Choices) -> Result<Choice> {
        let granted = |site, reason| Choice {
            site,
            reason,
            refusal: None,
        };
        let mut refusal = None;
        match graph.wish(value) {
            Wish::Pin(site) => {
                self.admits(graph, value, site)
                    .map_err(|error| error.context("it is pinned"))?;
                return Ok(granted(site, Reason::Pinned));
            }
            Wish::Region(site) => match self.supports(graph, value, site) {
                Ok(()) => {
                    return (self.has_room(graph, value, site))
                        .map(|()| granted(site, Reason::ByHand));
                }
                Err(error) => refusal = Some((site, Reason::Unsupported, error)),
            },
            Wish::Anywhere if graph.module[value].op.is_view() => {
                let viewed = graph
                    .operands(value)
                    .find_map(|operand| choices[operand.index()].as_ref());
                if let Some(viewed) =
                    viewed.filter(|viewed| self.sites[viewed.site].role != Role::LastResort)
                    && self.supports(graph, value, viewed.site).is_ok()
                {
                    return Ok(granted(viewed.site, Reason::Follows));
                }
            }
            Wish::Anywhere => {}
        }

        // A full site still takes what fits and has nowhere else to go, ahead of the last resort.
        let sites = self.sites;
        let with_role = |role| (0..sites.len()).filter(move |&site| sites[site].role == role);
        let listed = |insists| with_role(Role::Listed).map(move |site| (site, insists));
        let last_resort = with_role(Role::LastResort).map(|site| (site, true));
        let mut failure = None;
        for (site, insists) in listed(false).chain(listed(true)).chain(last_resort) {
            let Err((reason, error)) = self.offer(graph, value, site, insists) else {
                let refusal = refusal.filter(|(refuser, ..)| *refuser != site);
                return Ok(match refusal {
                    None => granted(site, Reason::FirstChoice),
                    Some((refuser, reason, error)) => Choice {
                        site,
                        reason,
                        refusal: Some((refuser, error)),
                    },
                });
            };
            refusal.get_or_insert((site, reason, error.clone()));
            failure = Some(error);
        }
        let error = failure.unwrap_or_else(|| error!(Internal, "there is no target"));
        Err(Error::new(
            error.kind(),
            format_args!("{error}; list cpu as a target too, to run it there"),
        ))
    }

    /// Offers an instruction to a site, which is full from now on if its budget has run out.
    fn offer(
        &mut self,
        graph: &Graph,
        value: ValueId,
        site: usize,
        insists: bool,
    ) -> Result<(), (Reason, Error)> {
        (self.supports(graph, value, site)).map_err(|error| (Reason::Unsupported, error))?;
        let budget = self.sites[site].weight_budget;
        if self.is_full[site] && !insists {
            let name = self.sites[site].backend.name();
            let error = error!(
                OutOfMemory,
                "{name} has spent its weight budget of {budget} bytes"
            );
            return Err((Reason::OverBudget, error));
        }
        self.has_room(graph, value, site).map_err(|error| {
            // A weight that could never fit says nothing of those after it.
            self.is_full[site] |= graph.weights(value).map(bytes_of).sum::<u64>() <= budget;
            (Reason::OverBudget, error)
        })
    }

    fn admits(&self, graph: &Graph, value: ValueId, site: usize) -> Result<()> {
        self.supports(graph, value, site)?;
        self.has_room(graph, value, site)
    }

    /// Whether the site runs the instruction, and the floating ones that come with it.
    pub(super) fn supports(&self, graph: &Graph, value: ValueId, site: usize) -> Result<()> {
        let (module, backend) = (&graph.module, &self.sites[site].backend);
        for instruction in [value]
            .into_iter()
            .chain(graph.retinue(value))
            .map(|value| &module[value])
        {
            if !matches!(instruction.op, Op::Literal(_)) {
                let inputs: Vec<_> = instruction
                    .inputs
                    .iter()
                    .map(|&input| module.ty(input))
                    .collect();
                let on_site =
                    |error: Error| error.context(format_args!("{} cannot run it", backend.name()));
                backend
                    .supports(&instruction.op, &inputs)
                    .map_err(on_site)?;
            }
        }
        Ok(())
    }

    fn has_room(&self, graph: &Graph, value: ValueId, site: usize) -> Result<()> {
        let weights: Vec<_> = graph.weights(value).collect();
        let (used, budget) = (self.committed.bytes(site), self.sites[site].weight_budget);
        let cost = self.committed.cost(site, &weights);
        match cost == 0 || used.saturating_add(cost) <= budget {
            true => Ok(()),
            false => Err(error!(
                OutOfMemory,
                "{} has no room for {cost} more bytes of weights: it holds {used}, and its budget is {budget}",
                self.sites[site].backend.name()
            )),
        }
    }
}
