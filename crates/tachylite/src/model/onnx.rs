//! Models that were read from ONNX.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use tachylite_ir::{Loader, Origin, Result, Source, Tensor};
pub(crate) use tachylite_onnx::CustomOperators;
pub(crate) use tachylite_onnx::FINGERPRINTS;
pub(crate) use tachylite_onnx::Files;
use tachylite_onnx::{Graph, HostValue};

use super::{Definition, Flattening, Metadata};
use crate::saved::{SavedModel, Writer};
use crate::{Container, Extent, Map, Port, Value};

/// A graph, and how it has been changed since it was read.
struct Onnx {
    graph: Graph,
    without_defaults: Vec<String>,
    seed: Option<u32>,
}

pub(crate) fn load(
    path: &Path,
    loader: &mut Loader,
    custom: &CustomOperators,
) -> Result<Arc<dyn Definition>> {
    Graph::load(path, loader, custom).map(unchanged)
}

pub(crate) fn read(files: Files, custom: &CustomOperators) -> Result<Arc<dyn Definition>> {
    Graph::read(files, None, custom).map(unchanged)
}

pub(crate) fn unchanged(graph: Graph) -> Arc<dyn Definition> {
    Arc::new(Onnx {
        graph,
        without_defaults: Vec::new(),
        seed: None,
    })
}

impl Definition for Onnx {
    fn inputs(&self) -> Vec<Port> {
        self.graph.inputs().iter().map(Port::from_onnx).collect()
    }

    fn outputs(&self) -> Vec<Port> {
        self.graph.outputs().iter().map(Port::from_onnx).collect()
    }

    fn nodes(&self) -> Vec<Origin> {
        self.graph.nodes().cloned().collect()
    }

    fn metadata(&self) -> Result<Metadata> {
        let model = self.graph.metadata()?;
        let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(Metadata {
            producer_name: text(&model.producer_name),
            producer_version: text(&model.producer_version),
            domain: text(&model.domain),
            version: model.model_version,
            description: text(&model.doc_string),
            graph_name: text(&model.graph.name),
            graph_description: text(&model.graph.doc_string),
            properties: (model.metadata_props.iter())
                .map(|property| (text(&property.key), text(&property.value)))
                .collect(),
        })
    }

    fn with_outputs(&self, positions: &[usize], in_place: &[usize]) -> Result<Arc<dyn Definition>> {
        Ok(unchanged(self.graph.with_outputs(positions, in_place)))
    }

    fn shared_buffers(&self) -> Vec<(usize, usize)> {
        self.graph.shared_buffers()
    }

    fn source(&self, pinned: BTreeSet<String>) -> Result<Arc<dyn Source>> {
        Ok(self.graph.source(pinned))
    }

    fn stateful_source(&self, pinned: BTreeSet<String>) -> Option<Arc<dyn Source>> {
        Some(self.graph.with_growing_caches()?.source(pinned))
    }

    fn save(&self, writer: &mut Writer) -> Result<SavedModel> {
        let Files {
            model,
            external,
            is_lenient,
            nchwc_block,
        } = self.graph.files().clone();
        Ok(SavedModel::Onnx {
            file: writer.add(model),
            external: (external.into_iter())
                .map(|(location, bytes)| (location, writer.add(bytes)))
                .collect(),
            without_defaults: self.without_defaults.clone(),
            seed: self.seed,
            lenient: is_lenient,
            nchwc_block,
        })
    }

    fn graph(&self) -> Option<&Graph> {
        Some(&self.graph)
    }

    fn has_custom_operators(&self) -> bool {
        self.graph.has_custom_operators()
    }

    fn defaults(&self) -> Vec<Port> {
        self.graph.defaults().map(Port::from_onnx).collect()
    }

    fn without_default(&self, name: &str) -> Option<Arc<dyn Definition>> {
        Some(Arc::new(Self {
            graph: self.graph.without_default(name)?,
            without_defaults: [&self.without_defaults[..], &[name.to_owned()]].concat(),
            seed: self.seed,
        }))
    }

    fn takes_seed(&self) -> bool {
        self.graph.takes_seed()
    }

    fn with_seed(&self, seed: u32) -> Option<Arc<dyn Definition>> {
        if !self.takes_seed() && self.seed.is_none() {
            return None;
        }
        Some(Arc::new(Self {
            graph: self.graph.with_seed(seed),
            without_defaults: self.without_defaults.clone(),
            seed: Some(seed),
        }))
    }

    fn flattening(&self) -> Option<&dyn Flattening> {
        (!self.graph.is_plain()).then_some(self)
    }
}

impl Flattening for Onnx {
    fn flatten(&self, inputs: &[Value]) -> Result<Vec<Tensor>> {
        let data: Vec<_> = inputs.iter().map(Value::to_onnx).collect::<Result<_>>()?;
        self.graph.flatten(&data)
    }

    fn unflatten(&self, results: Vec<Tensor>) -> Result<Vec<Value>> {
        let data = self.graph.unflatten(results)?;
        data.into_iter().map(Value::from_onnx).collect()
    }
}

impl Port {
    fn from_onnx(port: &tachylite_onnx::Port) -> Self {
        let extent = |extent: &tachylite_onnx::Extent| match extent {
            tachylite_onnx::Extent::Fixed(size) => Extent::Fixed(*size),
            tachylite_onnx::Extent::Named(name) => Extent::Named(name.clone()),
            tachylite_onnx::Extent::Unknown => Extent::Unknown,
        };
        let container = |container: &_| match container {
            tachylite_onnx::Container::Sequence => Container::Sequence,
            tachylite_onnx::Container::Optional => Container::Optional,
            tachylite_onnx::Container::Map(key) => Container::Map(*key),
        };
        Self {
            name: port.name.clone(),
            dtype: port.dtype,
            containers: port.containers.iter().map(container).collect(),
            shape: (port.shape.as_ref()).map(|shape| shape.iter().map(extent).collect()),
        }
    }
}

impl Value {
    pub(crate) fn to_onnx(&self) -> Result<HostValue> {
        Ok(match self {
            Self::Sequence(members) => {
                HostValue::Sequence(members.iter().map(Self::to_onnx).collect::<Result<_>>()?)
            }
            Self::Optional(member) => HostValue::Optional(
                member
                    .as_deref()
                    .map(Self::to_onnx)
                    .transpose()?
                    .map(Box::new),
            ),
            Self::Map(map) => HostValue::Map(map.keys().clone(), map.values().clone()),
            tensor => HostValue::Tensor(tensor.to_tensor()?),
        })
    }

    pub(crate) fn from_onnx(value: HostValue) -> Result<Self> {
        Ok(match value {
            HostValue::Tensor(tensor) => Self::Tensor(tensor),
            HostValue::Sequence(members) => Self::Sequence(
                members
                    .into_iter()
                    .map(Self::from_onnx)
                    .collect::<Result<_>>()?,
            ),
            HostValue::Optional(None) => Self::Optional(None),
            HostValue::Optional(Some(member)) => {
                Self::Optional(Some(Box::new(Self::from_onnx(*member)?)))
            }
            HostValue::Map(keys, values) if values.shape().len() == 2 => {
                Self::Sequence(map_of_each_row(keys, &values)?)
            }
            HostValue::Map(keys, values) => Self::Map(Map::new(keys, values)?),
        })
    }
}

/// The keys are in order already, and no element is copied.
fn map_of_each_row(keys: Tensor, matrix: &Tensor) -> Result<Vec<Value>> {
    let (dtype, count, bytes) = (matrix.dtype(), keys.len(), matrix.shared_bytes());
    let (keys, width) = (Arc::new(keys), dtype.bytes_for(count));
    let map = |row: usize| {
        let bytes = bytes.slice(row * width..(row + 1) * width);
        Ok(Value::Map(Map {
            keys: keys.clone(),
            values: Tensor::from_shared(dtype, vec![count], bytes)?,
        }))
    };
    (0..matrix.shape()[0]).map(map).collect()
}
