//! Data parallelism: a batch is split among devices, each with a replica of the model.

use tachylite_ir::{Argument, Result, Tensor, TensorType, ensure};
use tachylite_target::{Data, Destination};

use crate::engine::Engine;
use crate::execute::{Context, Counters, RuntimeTensor, run_concurrently};
use crate::open_target::{OpenTarget, Role};
use crate::{Extent, Port, arguments};

/// For each device, the list of targets with every device replaced by that one. If there is no
/// device, the list itself.
pub(crate) fn replicas(targets: &[OpenTarget]) -> Result<Vec<Vec<OpenTarget>>> {
    let Some(first) = targets.iter().position(OpenTarget::is_device) else {
        return Ok(vec![targets.to_vec()]);
    };
    ensure!(
        targets.iter().all(|target| target.offload_copy),
        InvalidInput,
        "a split batch is put together on the host, so it needs offload copy"
    );
    let replica = |device: &OpenTarget| {
        let replace = |(id, target): (usize, &OpenTarget)| match target.is_device() {
            true if id == first => device.clone(),
            true => device.clone().with_role(Role::Alias),
            false => target.clone(),
        };
        targets.iter().enumerate().map(replace).collect()
    };
    Ok(targets
        .iter()
        .filter(|target| target.is_device())
        .map(replica)
        .collect())
}

/// The positions of the inputs whose first axis is the named dim. There is at least one.
pub(crate) fn batched(ports: &[Port], dim: &str) -> Result<Vec<usize>> {
    let (batch, mut positions) = (Extent::from(dim), Vec::new());
    for (position, port) in ports.iter().enumerate() {
        let Some([first, rest @ ..]) = port.shape() else {
            continue;
        };
        ensure!(
            !rest.contains(&batch),
            InvalidInput,
            "the batch {dim:?} cannot be split: it is a later axis of {port}"
        );
        positions.extend((*first == batch).then_some(position));
    }
    ensure!(
        !positions.is_empty(),
        InvalidInput,
        "there is no batch to split: no input has {dim:?}, left open, as its first axis"
    );
    Ok(positions)
}

/// The inputs in at most `parts` shards, none of them empty unless the batch is.
pub(crate) fn split(
    inputs: Vec<RuntimeTensor>,
    ports: &[Port],
    batched: &[usize],
    parts: usize,
    counters: &Counters,
) -> Result<Vec<Vec<RuntimeTensor>>> {
    if parts == 1 {
        return Ok(vec![inputs]);
    }
    let originals: Vec<_> = inputs.iter().map(RuntimeTensor::original).collect();
    arguments::check(ports, &originals)?;
    let rows = originals[batched[0]].shape()[0];
    let parts = parts.min(rows).max(1);
    let mut shards = vec![inputs.clone(); parts];
    for &position in batched {
        let whole = inputs[position].tensor(counters)?;
        ensure!(
            whole.shape()[0] == rows,
            InvalidInput,
            "the input {:?} is {}, but the batch has {rows} rows",
            ports[position].name(),
            TensorType::of(&whole)
        );
        let row_bytes = whole.as_bytes().len() / rows.max(1);
        for (part, shard) in shards.iter_mut().enumerate() {
            let (start, end) = (rows * part / parts, rows * (part + 1) / parts);
            let shape = [&[end - start], &whole.shape()[1..]].concat();
            let bytes = &whole.as_bytes()[start * row_bytes..end * row_bytes];
            shard[position] =
                RuntimeTensor::new(Data::Host(Tensor::from_bytes(whole.dtype(), shape, bytes)?));
        }
    }
    Ok(shards)
}

/// Runs each shard on its own engine, and joins the results. The input at `batch` is one that was split.
pub(crate) fn run(
    engines: &[Engine],
    shards: Vec<Vec<RuntimeTensor>>,
    batch: usize,
    outputs: &[Port],
    context: &Context<'_>,
) -> Result<Vec<RuntimeTensor>> {
    let destinations = vec![Destination::Host; outputs.len()];
    let jobs = engines.iter().zip(shards).collect();
    let parts = run_concurrently(jobs, context, |(engine, shard)| {
        let rows = shard[batch].shape()[0];
        let results = engine.run(shard, None, &destinations, context)?;
        let results = results
            .into_iter()
            .map(|result| result.into_tensor(context.counters));
        Ok((rows, results.collect::<Result<Vec<_>>>()?))
    })?;
    let join = |(position, port): (usize, &Port)| {
        let first = &parts[0].1[position];
        let row_shape = first.shape().get(1..);
        let (mut bytes, mut total) = (Vec::new(), 0);
        for (rows, results) in &parts {
            let part = &results[position];
            ensure!(
                part.shape().first() == Some(rows) && part.shape().get(1..) == row_shape,
                InvalidInput,
                "the batch cannot be split: for {rows} rows, the output {:?} is {}",
                port.name(),
                TensorType::of(part)
            );
            bytes.extend_from_slice(part.as_bytes());
            total += rows;
        }
        let shape = [&[total], row_shape.unwrap_or_default()].concat();
        Ok(RuntimeTensor::new(Data::Host(Tensor::from_bytes(
            first.dtype(),
            shape,
            &bytes,
        )?)))
    };
    outputs.iter().enumerate().map(join).collect()
}
