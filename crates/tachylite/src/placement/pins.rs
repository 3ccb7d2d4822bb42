//! The nodes that the user has pinned to targets.

use std::collections::{BTreeMap, BTreeSet};

use tachylite_ir::{Origin, Result, ensure};

use crate::Model;
use crate::arguments::quoted;
use crate::open_target::{self, OpenTarget};

/// Target ids by node name and by operator.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pins {
    pub nodes: BTreeMap<String, usize>,
    pub operators: BTreeMap<String, usize>,
}

impl Pins {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.operators.is_empty()
    }

    pub fn target_of(&self, origin: &Origin) -> Option<usize> {
        let by_name = self.nodes.get(&*origin.name);
        by_name.or(self.operators.get(&*origin.operator)).copied()
    }

    /// Checks that every pin names a target, and some node of the model.
    pub fn check(&self, model: &Model, targets: &[OpenTarget]) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        for (pinned, &id) in self.nodes.iter().chain(&self.operators) {
            open_target::by_id(targets, id)
                .map_err(|error| error.context(format_args!("cannot pin {pinned:?}")))?;
        }
        let nodes = model.nodes();
        let names: BTreeSet<_> = nodes.iter().map(|node| &*node.name).collect();
        for name in self.nodes.keys() {
            ensure!(
                !name.is_empty() && names.contains(name.as_str()),
                InvalidInput,
                "cannot pin {name:?}: no node has that name"
            );
        }
        let operators: BTreeSet<_> = nodes.iter().map(|node| &*node.operator).collect();
        for operator in self.operators.keys() {
            ensure!(
                operators.contains(operator.as_str()),
                InvalidInput,
                "cannot pin {operator:?}: the model's operators are {}",
                quoted(operators)
            );
        }
        Ok(())
    }
}
