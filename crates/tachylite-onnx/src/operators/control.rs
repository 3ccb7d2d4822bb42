//! Calls, branches and loops.

use tachylite_ir::{Result, error};

use crate::import::{Item, Node};

pub fn identity(node: Node) -> Result<Item> {
    (node.item(0)).ok_or_else(|| error!(InvalidModel, "input 0 is missing"))
}

pub fn call(node: Node) -> Result<Vec<Item>> {
    node.run(node.required("body", Node::optional_graph)?, node.items(0))
}
