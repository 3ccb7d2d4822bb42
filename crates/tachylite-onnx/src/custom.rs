//! Operators that the user supplies. Each node gets its lowering as the model is read.

use std::collections::BTreeMap;
use std::sync::Arc;

use tachylite_frontend::{Tracer, Value};
use tachylite_ir::{DType, HostKernel, Result, Tensor, error};

use crate::import::{Item, Node, Outputs};
use crate::model::Attribute;

/// What makes the lowering of each node, by the domain and the name of its operator.
pub type CustomOperators = BTreeMap<(String, String), Arc<Instantiate>>;

type Instantiate = dyn Fn(CustomNode) -> Result<Box<dyn CustomLowering>> + Send + Sync;

/// The lowering of one node.
pub trait CustomLowering: Send + Sync {
    /// Takes the inputs that the node does not leave out.
    fn lower<'a>(&self, tracer: &'a Tracer<'a>, inputs: &[Value<'a>]) -> Result<Lowered<'a>>;
}

/// The outputs of a node.
pub enum Lowered<'a> {
    /// They have been traced.
    Values(Vec<Value<'a>>),
    /// They have these types, and whatever shapes the kernel gives them.
    Unranked(Arc<dyn HostKernel>, Vec<DType>),
}

/// A node of an ONNX model, whose operator is the user's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CustomNode {
    /// The node's name, or else that of its first output.
    pub name: String,
    /// The version of the operator's domain, if the model imports one.
    pub version: Option<i64>,
    /// The names of the inputs. One that is left out has an empty name.
    pub inputs: Vec<String>,
    /// The names of the outputs.
    pub outputs: Vec<String>,
    /// The element type of each output, if the model declares it.
    pub output_types: Vec<Option<DType>>,
    /// The attributes, but for subgraphs.
    pub attributes: BTreeMap<String, CustomAttribute>,
}

/// The value of a node's attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum CustomAttribute {
    /// An integer.
    Int(i64),
    /// A float.
    Float(f32),
    /// Any bytes, which are usually UTF-8.
    String(Vec<u8>),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A list of strings.
    Strings(Vec<String>),
    /// A tensor.
    Tensor(Tensor),
}

impl CustomAttribute {
    pub(crate) fn all(attributes: &[(String, Attribute)]) -> Result<BTreeMap<String, Self>> {
        let mut all = BTreeMap::new();
        for (name, attribute) in attributes {
            all.extend(Self::of(attribute)?.map(|value| (name.clone(), value)));
        }
        Ok(all)
    }

    fn of(attribute: &Attribute) -> Result<Option<Self>> {
        Ok(Some(match attribute {
            Attribute::Int(number) => Self::Int(*number),
            Attribute::Float(number) => Self::Float(*number),
            Attribute::Text(text) => Self::String(text.bytes.to_vec()),
            Attribute::Ints(numbers) => Self::Ints(numbers.to_vec()),
            Attribute::Floats(numbers) => Self::Floats(numbers.to_vec()),
            Attribute::Texts(texts) => Self::Strings(texts.to_vec()),
            Attribute::Tensor(constant) => Self::Tensor(constant.stored()?.ok_or_else(|| {
                error!(
                    Unsupported,
                    "a custom operator takes no attribute of {}",
                    constant.dtype()
                )
            })?),
            Attribute::Graph(_) | Attribute::Other => return Ok(None),
        }))
    }
}

macro_rules! readers {
    ($($reader:ident: $kind:literal, $variant:ident($value:ident) => $read:expr, $ty:ty;)*) => {$(
        #[doc = concat!("An attribute, if the node has it. Fails unless it is ", $kind, ".")]
        pub fn $reader(&self, name: &str) -> Result<Option<$ty>> {
            let read = self.attributes.get(name).map(|attribute| match attribute {
                CustomAttribute::$variant($value) => $read,
                _ => None,
            });
            let wrong = || error!(InvalidModel, "the attribute {name:?} is not {}", $kind);
            read.map(|value| value.ok_or_else(wrong)).transpose()
        }
    )*};
}

impl CustomNode {
    /// An item for each of the node's inputs, from those of the inputs that it does not leave out.
    pub fn spread<T>(&self, given: impl IntoIterator<Item = T>) -> Vec<Option<T>> {
        let mut given = given.into_iter();
        let item = |name: &String| (!name.is_empty()).then(|| given.next()).flatten();
        self.inputs.iter().map(item).collect()
    }

    readers! {
        int: "an integer", Int(number) => Some(*number), i64;
        float: "a float", Float(number) => Some(*number), f32;
        text: "text in UTF-8", String(bytes) => str::from_utf8(bytes).ok(), &str;
        ints: "a list of integers", Ints(numbers) => Some(&numbers[..]), &[i64];
        floats: "a list of floats", Floats(numbers) => Some(&numbers[..]), &[f32];
    }
}

pub(crate) fn lower(node: Node) -> Result<Vec<Item>> {
    let lowering = (node.custom()).ok_or_else(|| error!(Internal, "the node has no lowering"))?;
    let given = node.items(0).into_iter();
    let given = given.filter(|item| !matches!(item, Item::Absent));
    let inputs = node.tensors(&Vec::from_iter(given));
    node.tracer.check()?;
    match lowering.lower(node.tracer, &inputs)? {
        Lowered::Values(values) => values.into_items(),
        Lowered::Unranked(kernel, dtypes) => {
            node.call_unranked(kernel, &inputs, &dtypes).into_items()
        }
    }
}
