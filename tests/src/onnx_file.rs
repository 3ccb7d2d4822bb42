//! Writing ONNX files field by field, so that they can be as wrong as a test likes.

use tachylite::{DType, Model, Tensor};

/// ONNX's code for `f32`.
pub const FLOAT: i64 = 1;
/// ONNX's code for `i64`.
pub const INT64: i64 = 7;
/// ONNX's code for strings.
pub const STRING: i64 = 8;
/// ONNX's code for `bool`.
pub const BOOL: i64 = 9;

/// An encoded protobuf message. Each method is for the kind of message that it names.
#[derive(Clone, Default)]
pub struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Message> for Vec<u8> {
    fn from(message: Message) -> Self {
        message.0
    }
}

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    fn number(self, tag: u64, value: i64) -> Self {
        self.varint(tag << 3).varint(value as u64)
    }

    fn numbers(self, tag: u64, values: &[i64]) -> Self {
        values
            .iter()
            .fold(self, |message, &value| message.number(tag, value))
    }

    fn field(self, tag: u64, bytes: impl AsRef<[u8]>) -> Self {
        let mut message = self
            .varint(tag << 3 | 2)
            .varint(bytes.as_ref().len() as u64);
        message.0.extend(bytes.as_ref());
        message
    }

    fn fields(self, tag: u64, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        values
            .into_iter()
            .fold(self, |message, value| message.field(tag, value))
    }

    fn attribute(self, name: &str, kind: i64, value: Self) -> Self {
        self.field(5, value.field(1, name).number(20, kind))
    }

    /// A node with an integer attribute.
    pub fn int(self, name: &str, value: i64) -> Self {
        self.attribute(name, 2, Self::default().number(3, value))
    }

    /// A node with an attribute that lists integers.
    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.attribute(name, 7, Self::default().numbers(8, values))
    }

    fn real(self, tag: u64, value: f32) -> Self {
        let mut message = self.varint(tag << 3 | 5);
        message.0.extend(value.to_le_bytes());
        message
    }

    /// A node with a float attribute.
    pub fn float(self, name: &str, value: f32) -> Self {
        self.attribute(name, 1, Self::default().real(2, value))
    }

    /// A node with an attribute that lists floats.
    pub fn floats(self, name: &str, values: &[f32]) -> Self {
        let list = (values.iter()).fold(Self::default(), |list, &value| list.real(7, value));
        self.attribute(name, 6, list)
    }

    /// A node with an attribute that lists strings.
    pub fn texts(self, name: &str, values: &[&str]) -> Self {
        self.attribute(name, 8, Self::default().fields(9, values))
    }

    /// A node with a string attribute.
    pub fn text(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.attribute(name, 3, Self::default().field(4, value))
    }

    /// A node with a subgraph.
    pub fn subgraph(self, name: &str, graph: Self) -> Self {
        self.attribute(name, 5, Self::default().field(6, graph))
    }

    /// A graph with an input. A negative size is dynamic.
    pub fn input(self, name: &str, element: i64, shape: &[i64]) -> Self {
        let new = Self::default;
        self.field(
            11,
            new().field(1, name).field(2, shaped_type(element, shape)),
        )
    }

    /// A graph with an input that maps keys of one element type to values of another.
    pub fn map_input(self, name: &str, key: i64, value: i64) -> Self {
        self.field(
            11,
            Self::default()
                .field(1, name)
                .field(2, map_type(key, value)),
        )
    }

    /// A graph with an output that is a sequence of maps to floats.
    pub fn maps_output(self, name: &str, key: i64) -> Self {
        self.field(12, sequence_port(name, map_type(key, FLOAT)))
    }

    /// Adds an input to a subgraph, which need not say what it is.
    pub fn untyped_input(self, name: &str) -> Self {
        self.field(11, Self::default().field(1, name))
    }

    /// Adds an input to a graph that is a sequence of tensors.
    pub fn sequence_input(self, name: &str, element: i64, shape: &[i64]) -> Self {
        self.field(11, sequence_port(name, shaped_type(element, shape)))
    }

    /// Adds an output to a graph that is a sequence of tensors of floats.
    pub fn sequence_output(self, name: &str) -> Self {
        self.field(12, sequence_port(name, tensor_type(FLOAT)))
    }

    /// A graph with an initializer.
    pub fn constant(self, name: &str, tensor: Self) -> Self {
        self.field(5, tensor.field(8, name))
    }

    /// A model with an entry in its metadata.
    pub fn property(self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.field(14, Self::default().field(1, key).field(2, value))
    }

    /// A model with a function of the domain `local`, from `x` to `y`.
    pub fn function(self, name: &str, nodes: impl IntoIterator<Item = Self>) -> Self {
        let function = Self::default().field(1, name).field(4, "x").field(5, "y");
        self.field(25, function.field(10, "local").fields(7, nodes))
    }
}

fn sequence_port(name: &str, member: Message) -> Message {
    let new = Message::default;
    let sequence = new().field(4, new().field(1, member));
    new().field(1, name).field(2, sequence)
}

fn tensor_type(element: i64) -> Message {
    Message::default().field(1, Message::default().number(1, element))
}

fn shaped_type(element: i64, shape: &[i64]) -> Message {
    let new = Message::default;
    let shape = new().fields(1, shape.iter().map(|&size| new().number(1, size)));
    new().field(1, new().number(1, element).field(2, shape))
}

fn map_type(key: i64, value: i64) -> Message {
    let new = Message::default;
    new().field(5, new().number(1, key).field(2, tensor_type(value)))
}

/// A tensor with any bytes.
pub fn tensor(element: i64, shape: &[i64], bytes: impl AsRef<[u8]>) -> Message {
    Message::default()
        .numbers(1, shape)
        .number(2, element)
        .field(9, bytes)
}

/// A tensor of `i64`s.
pub fn integers(shape: &[i64], values: &[i64]) -> Message {
    tensor(
        INT64,
        shape,
        Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())),
    )
}

/// A tensor of `f32`s that are in another file.
pub fn external(shape: &[i64], location: &str, offset: u64) -> Message {
    let entries = [("location", location), ("offset", &offset.to_string())];
    let entries = entries.map(|(key, value)| Message::default().field(1, key).field(2, value));
    Message::default()
        .numbers(1, shape)
        .number(2, FLOAT)
        .fields(13, entries)
        .number(14, 1)
}

/// A node, whose operator may have its domain in front. Names are separated by commas.
pub fn node(operator: &str, inputs: &str, outputs: &str) -> Message {
    let (domain, operator) = operator.rsplit_once('.').unwrap_or(("", operator));
    let node = Message::default().field(4, operator).field(7, domain);
    node.fields(1, inputs.split_terminator(','))
        .fields(2, outputs.split_terminator(','))
}

/// A graph whose outputs have no declared type.
pub fn graph(nodes: impl IntoIterator<Item = Message>, outputs: &str) -> Message {
    let outputs = outputs
        .split_terminator(',')
        .map(|name| Message::default().field(1, name));
    Message::default().fields(1, nodes).fields(12, outputs)
}

/// A model, of an IR version far in the future.
pub fn model(graph: Message, opset: i64) -> Message {
    Message::default()
        .number(1, 99)
        .field(7, graph)
        .field(8, Message::default().number(2, opset))
}

/// A model of some nodes that give `y`. Its inputs `a`, `b`, ... have the element types and ranks
/// of the examples, and any sizes.
#[track_caller]
pub fn open_model(
    nodes: impl IntoIterator<Item = Message>,
    opset: i64,
    examples: &[Tensor],
) -> Model {
    use DType::{Bool, F16, F32, F64, I8, I16, I32, I64, String, U8, U16, U32, U64};
    let by_code = [
        F32, U8, I8, U16, I16, I32, I64, String, Bool, F16, F64, U32, U64,
    ];
    let graph = ('a'..)
        .zip(examples)
        .fold(graph(nodes, "y"), |graph, (name, example)| {
            let code = (1..)
                .zip(by_code)
                .find(|(_, dtype)| *dtype == example.dtype());
            graph.input(
                &name.to_string(),
                code.unwrap().0,
                &vec![-1; example.shape().len()],
            )
        });
    Model::from_bytes(model(graph, opset)).unwrap()
}
