//! The descriptive fields of a model. None affects a run, so they are decoded only when asked for.
//! Exporters write any bytes there, and that must not make a model invalid.

#![expect(missing_docs, reason = "the fields are those of `onnx.proto`")]

use prost::Message;
use prost::bytes::Bytes;

#[derive(Message)]
pub struct ModelMetadata {
    #[prost(bytes = "bytes", tag = "2")]
    pub producer_name: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub producer_version: Bytes,
    #[prost(bytes = "bytes", tag = "4")]
    pub domain: Bytes,
    #[prost(int64, optional, tag = "5")]
    pub model_version: Option<i64>,
    #[prost(bytes = "bytes", tag = "6")]
    pub doc_string: Bytes,
    #[prost(message, required, tag = "7")]
    pub graph: GraphMetadata,
    #[prost(message, repeated, tag = "14")]
    pub metadata_props: Vec<Property>,
}

#[derive(Message)]
pub struct GraphMetadata {
    #[prost(bytes = "bytes", tag = "2")]
    pub name: Bytes,
    #[prost(bytes = "bytes", tag = "10")]
    pub doc_string: Bytes,
}

#[derive(Message)]
pub struct Property {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}
