//! Diagnostic runs: profiling, bisection against the reference evaluator, and calibration.

use tachylite_ir::{Result, Tensor, ensure};
use tachylite_target::Destination;

use super::Session;
use crate::engine::Calibrator;
use crate::execute::{Context, RuntimeTensor};
use crate::{Calibration, Fault, KernelProfile, LayerError, Value};

impl Session {
    /// Runs the model and times each kernel, in the order that they ran.
    ///
    /// ```
    /// # use tachylite::{Session, Tensor, Value};
    /// # let session = Session::load("examples/dense.onnx")?;
    /// let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
    /// for kernel in session.profile(&inputs)? {
    ///     println!("{} on {}: {:?}", kernel.name, kernel.target, kernel.duration);
    /// }
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn profile(&self, inputs: &[Value]) -> Result<Vec<KernelProfile>> {
        let context = Context::profiling(&self.counters);
        let destinations = vec![Destination::Host; self.model.outputs.len()];
        self.execute(inputs, &destinations, &context)?;
        Ok(context.into_profile())
    }

    /// If an output differs from the reference evaluator's, bisects the model for the instruction at
    /// which the difference starts. `agrees` says whether an actual tensor is close enough to the
    /// expected one.
    ///
    /// This compiles and runs parts of the model a dozen times or so, on the reference evaluator too.
    ///
    /// ```
    /// # use tachylite::{Session, Tensor, Value};
    /// # let session = Session::load("examples/dense.onnx")?;
    /// let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
    /// let fault = session.find_fault(&inputs, |actual, expected| actual == expected)?;
    /// assert!(fault.is_none());
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn find_fault(
        &self,
        inputs: &[Value],
        agrees: impl Fn(&Tensor, &Tensor) -> bool,
    ) -> Result<Option<Fault>> {
        self.engines[0].find_fault(self.on_host(inputs)?, &agrees)
    }

    /// Runs the model in its own types on typical inputs, and records the range of each layer's
    /// input. A sample is the model's inputs in order. The result is valid for this model at any
    /// shape, on any target.
    ///
    /// ```
    /// # use tachylite::{Options, Precision, Session, Tensor, Value};
    /// # let session = Session::load("examples/dense.onnx")?;
    /// let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
    /// let calibration = session.calibrate([&inputs])?;
    /// let options = Options::new().precision(Precision::Int8).calibration(calibration);
    /// let quantized = Session::new(session.model(), &options)?;
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn calibrate(
        &self,
        samples: impl IntoIterator<Item = impl AsRef<[Value]>>,
    ) -> Result<Calibration> {
        let mut calibrator = Calibrator::new(&self.engines[0]);
        let mut samples = samples.into_iter().enumerate().peekable();
        ensure!(
            samples.peek().is_some(),
            InvalidInput,
            "calibration needs at least one sample"
        );
        for (number, sample) in samples {
            (self.on_host(sample.as_ref()))
                .and_then(|inputs| calibrator.add(inputs))
                .map_err(|error| error.context(format_args!("sample {number}")))?;
        }
        Ok(calibrator.finish())
    }

    /// Converts one layer at a time to the session's precision, and measures the error that this
    /// causes in the outputs. The layer with the largest error comes first.
    ///
    /// This compiles and runs the model once for each layer.
    pub fn layer_errors(&self, inputs: &[Value]) -> Result<Vec<LayerError>> {
        self.engines[0].layer_errors(self.on_host(inputs)?)
    }

    fn on_host(&self, inputs: &[Value]) -> Result<Vec<Tensor>> {
        let to_tensor = |input: RuntimeTensor| input.into_tensor(&self.counters);
        self.runtime_inputs(inputs)?
            .into_iter()
            .map(to_tensor)
            .collect()
    }
}
