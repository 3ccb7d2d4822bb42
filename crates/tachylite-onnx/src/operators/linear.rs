//! Matrix products.

use tachylite_ir::Result;

use crate::import::Node;
use crate::vocabulary::Value;

pub fn matmul(node: Node) -> Value {
    let [a, b] = node.inputs();
    a.matmul(b).cast(a.dtype())
}

pub fn gemm(node: Node) -> Result<Value> {
    let operand = |position, flag| -> Result<Value> {
        let matrix = node.input(position);
        matrix.sizes::<2>()?;
        Ok(if node.flag(flag, false) {
            matrix.transposed()
        } else {
            matrix
        })
    };
    let scaled = |term, name| match node.float(name, 1.0) {
        1.0 => term,
        factor => term * factor,
    };
    let (a, b) = (operand(0, "transA")?, operand(1, "transB")?);
    let product: Value = scaled(a.matmul(b).cast(a.dtype()), "alpha");
    Ok(
        match node.optional(2).filter(|_| node.float("beta", 1.0) != 0.0) {
            Some(c) => product + scaled(c, "beta").broadcast_to(&product.shape()),
            None => product,
        },
    )
}
