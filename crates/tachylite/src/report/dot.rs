//! Plans in Graphviz's language: a node for each instruction, and a box for each nested module.

use std::fmt::{self, Write};

use tachylite_ir::{Instruction, Module, Op};

use crate::engine::CompiledPlan;

/// Pale colours that black text reads on, by target id.
const COLOURS: [&str; 10] = [
    "#b3d9ff", "#ffd9b3", "#c6ecc6", "#f5c6ec", "#fff2b3", "#d9ccff", "#b3f0e6", "#ffc6c6",
    "#e0e6b3", "#d9d9d9",
];

pub(super) struct Drawing<'a>(pub &'a CompiledPlan);

/// Text as a Graphviz string that shows just that text, a line for each item.
struct Label(Vec<String>);

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_char('"')?;
        for character in self.0.join("\n").chars() {
            match character {
                '\n' => formatter.write_str("\\n")?,
                '"' | '\\' => write!(formatter, "\\{character}")?,
                '&' => formatter.write_str("&amp;")?,
                _ => formatter.write_char(character)?,
            }
        }
        formatter.write_char('"')
    }
}

fn label(instruction: &Instruction) -> Label {
    let title = match &instruction.op {
        Op::Parameter { name, .. } => format!("{name:?}"),
        Op::Fused(fused) => fused
            .anchor
            .as_ref()
            .map_or("elementwise", Op::name)
            .to_owned(),
        Op::Host(host) => format!("host {:?}", host.kernel.name()),
        op => op.name().to_owned(),
    };
    let origin = instruction.origin.iter().map(ToString::to_string);
    Label(
        [title]
            .into_iter()
            .chain(origin)
            .chain([instruction.ty.to_string()])
            .collect(),
    )
}

impl Drawing<'_> {
    /// Draws a module whose nodes' names start with `prefix`. Gives the name of each output.
    ///
    /// A region's parameters and tuple are not drawn: edges go straight in, from `arguments`.
    fn module(
        &self,
        out: &mut fmt::Formatter<'_>,
        module: &Module,
        prefix: &str,
        arguments: Option<(&[String], &str)>,
        edges: &mut Vec<(String, String)>,
    ) -> Result<Vec<String>, fmt::Error> {
        let (mut arguments, colour) = match arguments {
            Some((names, colour)) => (names.iter(), colour),
            None => ([].iter(), "white"),
        };
        // For each value, the node that makes each of its tensors. Weights are left out.
        let mut producers: Vec<Vec<String>> = Vec::new();
        for (value, instruction) in module.iter() {
            let name = format!("{prefix}_{}", value.index());
            let inputs = instruction
                .inputs
                .iter()
                .flat_map(|input| &producers[input.index()]);
            let inputs: Vec<_> = inputs.cloned().collect();
            let made_by = match &instruction.op {
                Op::Parameter { .. } if let Some(argument) = arguments.next() => {
                    vec![argument.clone()]
                }
                Op::Literal(_) if colour != "white" && !module.outputs().contains(&value) => {
                    Vec::new()
                }
                Op::GetTupleElem { index } => vec![inputs[*index].clone()],
                Op::RunOnTarget { target_id, body } => {
                    let target = self.0.targets[*target_id].name();
                    let title = Label(vec![format!(
                        "{} on {target} (target {target_id})",
                        body.name()
                    )]);
                    let colour = COLOURS[target_id % COLOURS.len()];
                    writeln!(out, "subgraph cluster_{name} {{ label={title};")?;
                    let outputs = self.module(out, body, &name, Some((&inputs, colour)), edges)?;
                    writeln!(out, "}}")?;
                    outputs
                }
                op => {
                    writeln!(
                        out,
                        "{name} [label={}, fillcolor=\"{colour}\"];",
                        label(instruction)
                    )?;
                    edges.extend(inputs.into_iter().map(|input| (input, name.clone())));
                    for (position, nested) in op.modules().into_iter().enumerate() {
                        let prefix = format!("{name}_m{position}");
                        let title = Label(vec![format!("{:?}", nested.name())]);
                        writeln!(
                            out,
                            "subgraph cluster_{prefix} {{ label={title}; style=dashed;"
                        )?;
                        let outputs = self.module(out, nested, &prefix, None, edges)?;
                        writeln!(out, "}}")?;
                        edges.extend(outputs.into_iter().map(|output| (output, name.clone())));
                    }
                    vec![name; instruction.ty.tensors().len()]
                }
            };
            producers.push(made_by);
        }
        Ok(module
            .outputs()
            .iter()
            .flat_map(|output| &producers[output.index()])
            .cloned()
            .collect())
    }
}

impl fmt::Display for Drawing<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "digraph plan {{\nnode [shape=box, style=filled, fillcolor=white];"
        )?;
        // An edge inside a box would pull both of its ends in, so they all come last.
        let mut edges = Vec::new();
        let outputs = self.module(out, &self.0.module, "value", None, &mut edges)?;
        for (position, output) in outputs.into_iter().enumerate() {
            writeln!(out, "output_{position} [shape=oval];")?;
            edges.push((output, format!("output_{position}")));
        }
        for (from, to) in edges {
            writeln!(out, "{from} -> {to};")?;
        }
        writeln!(out, "}}")
    }
}
