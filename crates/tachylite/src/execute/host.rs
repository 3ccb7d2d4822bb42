//! Running a host kernel, with the threads of the session's CPU.

use std::time::Instant;

use tachylite_ir::{Host, Origin, Result, Sizes, Tensor};
use tachylite_target::Data;

use super::{Context, RuntimeTensor};
use crate::KernelProfile;
use crate::open_target::OpenTarget;

pub(super) struct HostCall {
    host: Host,
    origin: Option<Origin>,
    /// The first target that has threads to lend, if any does.
    lender: Option<OpenTarget>,
}

impl HostCall {
    pub fn new(host: &Host, origin: Option<&Origin>, targets: &[OpenTarget]) -> Self {
        let mut lenders = targets.iter().filter(|open| open.host_threads().is_some());
        Self {
            host: host.clone(),
            origin: origin.cloned(),
            lender: lenders.next().cloned(),
        }
    }

    pub fn run(
        &self,
        inputs: Vec<RuntimeTensor>,
        sizes: &Sizes,
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        let inputs = (inputs.into_iter()).map(|input| input.into_tensor(context.counters));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        context.check_cancellation()?;
        // The lock keeps regions from disturbing the time.
        let profile = (context.profile.as_ref()).map(|profile| (profile.lock(), Instant::now()));
        let threads = self.lender.as_ref().and_then(|open| open.host_threads());
        let results = (self.host).run(&inputs, sizes, threads, &|| context.check_cancellation());
        let results = results.map_err(|error| error.at(self.origin.as_ref()))?;
        if let Some((mut profile, start)) = profile {
            let bytes = |tensor: &Tensor| tensor.as_bytes().len() as u64;
            profile.push(KernelProfile {
                duration: start.elapsed(),
                name: self.host.kernel.name().to_owned(),
                node: (self.origin.as_ref().map(Origin::to_string)).unwrap_or_default(),
                target: "host".to_owned(),
                flops: 0,
                bytes: inputs.iter().chain(&results).map(bytes).sum(),
            });
        }
        let results = results.into_iter().map(Data::Host);
        Ok(results.map(RuntimeTensor::new).collect())
    }
}
