//! From decoded messages to a [`Model`]: finds each node's operator and each name's value, and
//! gives each call of a function its own copy of the body.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;
use tachylite_ir::{Constant, DType, Origin, Result, bail, ensure, error};

use super::external_data::ExternalData;
use super::{proto, tensor, topological_sort};
use crate::model::{Attribute, Body, BodyId, Model, NodeDefinition, Port, Slot, Text};
use crate::operators::{self, OPSETS, nchwc};
use crate::{CustomAttribute, CustomLowering, CustomNode, CustomOperators, custom};

/// How deep subgraphs and function calls may nest. Each level costs stack, here and on import.
const MAX_NESTING: usize = 48;

/// How many nodes, inputs and outputs the copies of function bodies may add up to. Functions that
/// call each other twice would otherwise make a small file take for ever.
const MAX_COPIED: usize = 1 << 20;

type FunctionKey<'a> = (&'a str, &'a str, &'a str);

pub(super) fn resolve<'a>(
    model: &'a proto::Model,
    external_data: ExternalData<'a>,
    is_lenient: bool,
    custom: &'a CustomOperators,
) -> Result<Model> {
    let Some(graph) = &model.graph else {
        bail!(
            InvalidModel,
            "not an ONNX model: it has no graph. It may be another protobuf message, such as a \
             tensor, or a TensorFlow or Core ML model that has yet to be converted"
        );
    };
    let functions = model.functions.iter().map(|function| {
        let key = (
            domain(&function.domain),
            &*function.name,
            &*function.overload,
        );
        (key, function)
    });
    let mut resolver = Resolver {
        functions: functions.collect(),
        custom,
        imports: &model.opset_import,
        declared_types: HashMap::new(),
        external_data,
        is_lenient,
        has_passed_over: false,
        decoded: HashMap::new(),
        bodies: Vec::new(),
        initializers: HashMap::new(),
        defaults: Vec::new(),
        slot_count: 0,
        copied: 0,
        nesting: 0,
        calls: Vec::new(),
    };
    resolver.check_operators(model)?;

    let port = |role: &str, info: &proto::ValueInfo| {
        tensor::port(info)
            .map_err(|error| error.context(format_args!("the {role} {:?}", info.name)))
    };
    let inputs = free_inputs(graph).map(|info| port("input", info));
    let inputs = inputs.collect::<Result<_>>()?;
    let outputs = graph.output.iter().map(|info| port("output", info));
    let outputs = outputs.collect::<Result<_>>()?;
    let mut frame = Frame {
        opset: default_opset(&model.opset_import)?,
        ..Frame::default()
    };
    let main = resolver.graph(graph, &mut frame)?;
    let mut definitions = resolver.bodies.iter().flat_map(|body| &body.nodes);
    Ok(Model {
        seed: (definitions.any(operators::lacks_seed)).then(|| resolver.new_slot()),
        has_growing_caches: false,
        in_place: HashSet::new(),
        denotations: graph.input.iter().flat_map(tensor::denotations).collect(),
        inputs,
        defaults: resolver.defaults,
        outputs,
        main,
        bodies: resolver.bodies,
        initializers: resolver.initializers,
        files: super::Files {
            external: resolver.external_data.files,
            is_lenient: resolver.has_passed_over,
            ..Default::default()
        },
    })
}

/// The default domain has two spellings.
fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

fn key(node: &proto::Node) -> (String, String) {
    (domain(&node.domain).into(), node.op_type.clone())
}

fn default_opset(imports: &[proto::Opset]) -> Result<Option<i64>> {
    let import = imports
        .iter()
        .find(|opset| domain(&opset.domain).is_empty());
    let version = import.map(|opset| opset.version);
    if let Some(version) = version {
        ensure!(
            OPSETS.contains(&version),
            Unsupported,
            "opset {version} is not supported, only {} to {}",
            OPSETS.start(),
            OPSETS.end()
        );
    }
    Ok(version)
}

/// A node without a name goes by that of its first output.
fn origin(node: &proto::Node) -> Origin {
    let mut names = [&node.name].into_iter().chain(&node.output);
    let name = names.find(|name| !name.is_empty());
    Origin {
        operator: node.op_type.as_str().into(),
        name: name.map_or("", String::as_str).into(),
    }
}

/// The inputs that have no initializer.
fn free_inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let sparse = graph.sparse_initializer.iter().map(|tensor| &tensor.values);
    let tensors = graph.initializer.iter().chain(sparse);
    let initialized: HashSet<_> = tensors.map(|tensor| &tensor.name).collect();
    (graph.input.iter()).filter(move |input| !initialized.contains(&input.name))
}

/// The main graph or one call of a function, with the subgraphs in it that are being resolved.
#[derive(Default)]
struct Frame<'a> {
    opset: Option<i64>,
    /// The caller's attributes, followed by the function's defaults.
    attributes: Vec<(String, Attribute)>,
    /// The names of each graph, outermost first. An input that the caller left out has no slot.
    scopes: Vec<HashMap<&'a str, Option<Slot>>>,
}

impl Frame<'_> {
    fn look_up(&self, name: &str) -> Result<Option<Slot>> {
        if name.is_empty() {
            return Ok(None);
        }
        let found = self.scopes.iter().rev().find_map(|scope| scope.get(name));
        (found.copied()).ok_or_else(|| error!(InvalidModel, "the value {name:?} is not defined"))
    }
}

struct Resolver<'a> {
    functions: HashMap<FunctionKey<'a>, &'a proto::Function>,
    custom: &'a CustomOperators,
    imports: &'a [proto::Opset],
    /// Of the values of the graphs so far, if there are custom operators.
    declared_types: HashMap<String, DType>,
    external_data: ExternalData<'a>,
    is_lenient: bool,
    has_passed_over: bool,
    /// Attributes by address, so that the copies of a function share what they hold.
    decoded: HashMap<*const proto::Attribute, Attribute>,
    bodies: Vec<Body>,
    initializers: HashMap<Slot, Constant>,
    defaults: Vec<(Port, Slot)>,
    slot_count: usize,
    copied: usize,
    nesting: usize,
    /// The functions that are being copied, outermost first.
    calls: Vec<&'a proto::Function>,
}

impl<'a> Resolver<'a> {
    fn function(&self, node: &'a proto::Node) -> Option<&'a proto::Function> {
        let key = (domain(&node.domain), &*node.op_type, &*node.overload);
        self.functions.get(&key).copied()
    }

    fn check_operators(&self, model: &'a proto::Model) -> Result<()> {
        let missing = model.all_nodes().into_iter().filter(|node| {
            let operator = operators::find(domain(&node.domain), &node.op_type);
            operator.is_none()
                && self.function(node).is_none()
                && !self.custom.contains_key(&key(node))
        });
        let names = missing.map(|node| match domain(&node.domain) {
            "" => node.op_type.escape_debug().to_string(),
            domain => format!("{}.{}", domain.escape_debug(), node.op_type.escape_debug()),
        });
        let names = Vec::from_iter(names.collect::<BTreeSet<_>>());
        ensure!(
            names.is_empty(),
            Unsupported,
            "unsupported operators: {}",
            names.join(", ")
        );
        Ok(())
    }

    fn new_slot(&mut self) -> Slot {
        self.slot_count += 1;
        Slot(self.slot_count - 1)
    }

    fn define(
        &mut self,
        scope: &mut HashMap<&'a str, Option<Slot>>,
        name: &'a str,
    ) -> Result<Slot> {
        let slot = self.new_slot();
        require!(
            scope.insert(name, Some(slot)).is_none(),
            "the value {name:?} is defined twice"
        );
        Ok(slot)
    }

    fn graph(&mut self, graph: &'a proto::Graph, frame: &mut Frame<'a>) -> Result<BodyId> {
        let mut scope = HashMap::new();
        let inputs = free_inputs(graph).map(|input| self.define(&mut scope, &input.name));
        let inputs = inputs.collect::<Result<_>>()?;
        let external_data = &mut self.external_data;
        let mut constants = Vec::new();
        // Of two with one name the last counts, as in onnxruntime. The other's data may be missing.
        let last: HashMap<_, _> =
            (graph.initializer.iter().map(|dense| &dense.name).zip(0..)).collect();
        for (dense, _) in
            (graph.initializer.iter().zip(0..)).filter(|(dense, at)| last[&dense.name] == *at)
        {
            constants.push((&dense.name, tensor::dense(dense, external_data)));
        }
        for sparse in &graph.sparse_initializer {
            constants.push((&sparse.values.name, tensor::sparse(sparse, external_data)));
        }
        for (name, constant) in constants {
            let place = format_args!("the initializer {name:?}");
            let constant = constant.map_err(|error| error.context(place))?;
            let slot = self.define(&mut scope, name)?;
            self.initializers.insert(slot, constant);
        }
        if self.nesting == 0 {
            let defaults = graph.input.iter().filter_map(|input| {
                let slot =
                    scope[&*input.name].filter(|slot| self.initializers.contains_key(slot))?;
                Some((tensor::port(input).ok()?, slot))
            });
            self.defaults = defaults.collect();
        }
        if !self.custom.is_empty() {
            let decode = |bytes: &Bytes| proto::ValueInfo::decode(bytes.clone()).ok();
            let inner = Vec::from_iter(graph.value_info.iter().filter_map(decode));
            let ports =
                (inner.iter().chain(&graph.output)).filter_map(|info| tensor::port(info).ok());
            (self.declared_types).extend(ports.filter_map(|port| Some((port.name, port.dtype?))));
        }
        let outputs: Vec<_> = graph.output.iter().map(|output| &*output.name).collect();
        let id = self.body(scope, inputs, &graph.node, &outputs, frame)?;
        let declared = graph.output.iter().map(|output| tensor::port(output).ok());
        self.bodies[id.0].declared_outputs = declared.collect();
        let declared = free_inputs(graph).filter_map(|input| tensor::port(input).ok());
        self.bodies[id.0].declared_inputs = declared.collect();
        Ok(id)
    }

    fn body(
        &mut self,
        mut scope: HashMap<&'a str, Option<Slot>>,
        inputs: Vec<Slot>,
        nodes: &'a [proto::Node],
        outputs: &[&str],
        frame: &mut Frame<'a>,
    ) -> Result<BodyId> {
        self.nesting += 1;
        ensure!(
            self.nesting <= MAX_NESTING,
            Unsupported,
            "subgraphs and functions are nested more than {MAX_NESTING} deep"
        );
        for node in nodes {
            for name in node.output.iter().filter(|name| !name.is_empty()) {
                (self.define(&mut scope, name)).map_err(|error| error.context(origin(node)))?;
            }
        }
        frame.scopes.push(scope);
        let mut definitions = Vec::with_capacity(nodes.len());
        for node in nodes {
            let definition = self.definition(node, origin(node), frame);
            definitions.push(definition.map_err(|error| error.context(origin(node)))?);
        }
        let outputs = outputs.iter().map(|name| {
            (frame.look_up(name).ok().flatten())
                .ok_or_else(|| error!(InvalidModel, "the output {name:?} is not defined"))
        });
        let outputs = outputs.collect::<Result<_>>()?;
        let blocked = (nodes.iter().zip(&definitions))
            .filter(|(node, _)| node.domain == nchwc::DOMAIN)
            .map(|(_, definition)| definition.saved)
            .collect();
        let mut nodes = topological_sort::sorted(definitions)?;
        nchwc::skip_reshapes(&mut nodes, &blocked);
        self.bodies.push(Body {
            inputs,
            outputs,
            nodes,
            declared_inputs: Vec::new(),
            declared_outputs: Vec::new(),
        });
        frame.scopes.pop();
        self.nesting -= 1;
        Ok(BodyId(self.bodies.len() - 1))
    }

    fn definition(
        &mut self,
        node: &'a proto::Node,
        origin: Origin,
        frame: &mut Frame<'a>,
    ) -> Result<NodeDefinition> {
        if !self.calls.is_empty() {
            self.copied += 1 + node.input.len() + node.output.len() + node.attribute.len();
            ensure!(
                self.copied <= MAX_COPIED,
                Unsupported,
                "the model's functions expand to too many nodes"
            );
        }
        let slots = |names: &[String]| -> Result<Vec<_>> {
            names.iter().map(|name| frame.look_up(name)).collect()
        };
        let (mut inputs, outputs) = (slots(&node.input)?, slots(&node.output)?);
        let saved = self.new_slot();
        let mut attributes = self.attributes(&node.attribute, frame)?;
        let captures = self.captures(&attributes, saved);

        let custom = self.instantiate(node, &origin, &attributes)?;
        let lowering = match self.function(node) {
            _ if custom.is_some() => custom::lower,
            Some(function) => {
                let body = self.copy(function, &inputs, attributes, frame.opset)?;
                attributes = vec![("body".to_owned(), Attribute::Graph(body))];
                inputs.retain(Option::is_some);
                operators::CALL
            }
            None => {
                require!(
                    frame.opset.is_some() || !domain(&node.domain).is_empty(),
                    "the model imports no opset for the default domain"
                );
                let operator = operators::find(domain(&node.domain), &node.op_type);
                let operator =
                    operator.ok_or_else(|| error!(Unsupported, "unsupported operator"))?;
                match operator.check_schema(&inputs, &attributes) {
                    Err(error) if self.is_lenient => {
                        if !mem::replace(&mut self.has_passed_over, true) {
                            let error = error.context(&origin);
                            tracing::warn!("{error}, and is ignored as when the model was saved");
                        }
                    }
                    checked => checked?,
                }
                operator.lowering
            }
        };
        Ok(NodeDefinition {
            origin,
            lowering,
            custom,
            opset: frame.opset.unwrap_or(*OPSETS.end()),
            inputs,
            captures,
            outputs,
            saved,
            attributes,
            cache: Default::default(),
        })
    }

    /// The lowering of a node whose operator is the user's.
    fn instantiate(
        &self,
        node: &proto::Node,
        origin: &Origin,
        attributes: &[(String, Attribute)],
    ) -> Result<Option<Arc<dyn CustomLowering>>> {
        if self.custom.is_empty() {
            return Ok(None);
        }
        let Some(instantiate) = self.custom.get(&key(node)) else {
            return Ok(None);
        };
        let import =
            (self.imports.iter()).find(|opset| domain(&opset.domain) == domain(&node.domain));
        // A function has names of its own.
        let declared = |name| {
            self.declared_types
                .get(name)
                .copied()
                .filter(|_| self.calls.is_empty())
        };
        let lowering = instantiate(CustomNode {
            name: origin.name.to_string(),
            version: import.map(|opset| opset.version),
            inputs: node.input.clone(),
            outputs: node.output.clone(),
            output_types: node.output.iter().map(declared).collect(),
            attributes: CustomAttribute::all(attributes)?,
        })?;
        Ok(Some(lowering.into()))
    }

    /// What a node's subgraphs use from outside: slots are numbered in order, so those are the
    /// ones that are older than the node's own.
    fn captures(&self, attributes: &[(String, Attribute)], own: Slot) -> Vec<Slot> {
        let mut used = BTreeSet::new();
        for (_, attribute) in attributes {
            if let Attribute::Graph(id) = attribute {
                let body = &self.bodies[id.0];
                used.extend(body.nodes.iter().flat_map(NodeDefinition::reads));
                used.extend(&body.outputs);
            }
        }
        used.range(..own).copied().collect()
    }

    fn copy(
        &mut self,
        function: &'a proto::Function,
        arguments: &[Option<Slot>],
        mut attributes: Vec<(String, Attribute)>,
        caller_opset: Option<i64>,
    ) -> Result<BodyId> {
        require!(
            !(self.calls.iter()).any(|&active| std::ptr::eq(active, function)),
            "the function calls itself"
        );
        require!(
            arguments.len() <= function.input.len(),
            "the function takes {} inputs, not {}",
            function.input.len(),
            arguments.len()
        );
        ensure!(
            !(attributes.iter()).any(|(_, value)| matches!(value, Attribute::Graph(_))),
            Unsupported,
            "a graph cannot be passed to a function"
        );
        self.calls.push(function);
        self.copied += function.input.len() + function.output.len();
        self.copied += function.attribute_proto.len();
        let mut frame = Frame {
            opset: default_opset(&function.opset_import)?.or(caller_opset),
            ..Frame::default()
        };
        attributes.extend(self.attributes(&function.attribute_proto, &mut frame)?);
        frame.attributes = attributes;
        let (mut scope, mut inputs) = (HashMap::new(), Vec::new());
        for (position, name) in function.input.iter().enumerate() {
            match arguments.get(position) {
                Some(Some(_)) => inputs.push(self.define(&mut scope, name)?),
                _ => _ = scope.insert(name, None),
            }
        }
        let outputs: Vec<_> = function.output.iter().map(String::as_str).collect();
        let body = self.body(scope, inputs, &function.node, &outputs, &mut frame)?;
        self.calls.pop();
        Ok(body)
    }

    fn attributes(
        &mut self,
        messages: &'a [proto::Attribute],
        frame: &mut Frame<'a>,
    ) -> Result<Vec<(String, Attribute)>> {
        let mut attributes = Vec::with_capacity(messages.len());
        for message in messages {
            let value = if !message.ref_attr_name.is_empty() {
                let mut passed = frame.attributes.iter();
                let passed = passed.find(|(name, _)| *name == message.ref_attr_name);
                passed.map(|(_, value)| value.clone())
            } else if let Some(graph) = &message.g {
                Some(Attribute::Graph(self.graph(graph, frame)?))
            } else {
                let place = format_args!("the attribute {:?}", message.name);
                Some(self.shared(message).map_err(|error| error.context(place))?)
            };
            attributes.extend(value.map(|value| (message.name.clone(), value)));
        }
        Ok(attributes)
    }

    fn shared(&mut self, message: &'a proto::Attribute) -> Result<Attribute> {
        if let Some(value) = self.decoded.get(&std::ptr::from_ref(message)) {
            return Ok(value.clone());
        }
        let value = plain_attribute(message, &mut self.external_data)?;
        if !self.calls.is_empty() {
            self.decoded.insert(message, value.clone());
        }
        Ok(value)
    }
}

/// Goes by the field that is set. The declared kind matters only for zeros and empty lists, which
/// some writers leave out.
fn plain_attribute(
    message: &proto::Attribute,
    external_data: &mut ExternalData,
) -> Result<Attribute> {
    let is = |kind: i32, is_set: bool| message.kind == kind || (message.kind == 0 && is_set);
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(if let Some(dense) = &message.t {
        Attribute::Tensor(tensor::dense(dense, external_data)?)
    } else if let Some(sparse) = &message.sparse_tensor {
        Attribute::Tensor(tensor::sparse(sparse, external_data)?)
    } else if is(proto::Attribute::INT, message.i.is_some()) {
        Attribute::Int(message.i())
    } else if is(proto::Attribute::FLOAT, message.f.is_some()) {
        Attribute::Float(message.f())
    } else if is(proto::Attribute::STRING, message.s.is_some()) {
        Attribute::Text(Text {
            bytes: message.s().into(),
            lossy: text(message.s()).into(),
        })
    } else if is(proto::Attribute::INTS, !message.ints.is_empty()) {
        Attribute::Ints(message.ints[..].into())
    } else if is(proto::Attribute::FLOATS, !message.floats.is_empty()) {
        Attribute::Floats(message.floats[..].into())
    } else if is(proto::Attribute::STRINGS, !message.strings.is_empty()) {
        Attribute::Texts(message.strings.iter().map(|bytes| text(bytes)).collect())
    } else {
        Attribute::Other
    })
}
