//! Runs text IR on the device and on the reference evaluator, and compares the two.

use std::sync::LazyLock;

use tachylite_ir::{Argument, DType, Module, Scalar, Sizes, Tensor};
use tachylite_target::{Allocator, Data, Destination, Target};
use tachylite_vulkan::testing::has_device;
use tachylite_vulkan::{DeviceKind, VulkanOptions, VulkanTarget};

static DEVICE: LazyLock<Option<VulkanTarget>> =
    LazyLock::new(|| has_device().then(|| VulkanTarget::new(0, &options()).unwrap()));

/// The defaults, with no files written.
pub fn options() -> VulkanOptions {
    VulkanOptions {
        cache_directory: None,
        ..VulkanOptions::default()
    }
}

/// Options under which small inputs get the kernels that large ones would.
pub fn on_one_unit() -> VulkanOptions {
    VulkanOptions {
        compute_units: 1.try_into().ok(),
        ..options()
    }
}

pub fn target(options: &VulkanOptions) -> Option<VulkanTarget> {
    let device = DEVICE.as_ref()?;
    Some(match options.allocation_limit {
        Some(_) => VulkanTarget::new(0, options).unwrap(),
        None => device.share(options),
    })
}

pub fn has_feature(name: &str) -> bool {
    (DEVICE.as_ref()).is_some_and(|device| device.info().features.contains(&name))
}

/// Whether the device is fast enough for large inputs and many pipelines.
pub fn is_hardware() -> bool {
    (DEVICE.as_ref()).is_some_and(|device| device.info().kind != DeviceKind::Software)
}

/// Seeded elements: floats in [-1, 1), and integers from the whole of their range.
pub fn random(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    let elements = (0..shape.iter().product()).map(|_| match dtype {
        DType::Bool => Scalar::from_bits(dtype, random.u64(..2)),
        _ if dtype.is_float() => Scalar::from_f64(dtype, 2.0 * random.f64() - 1.0),
        _ => Scalar::from_bits(dtype, random.u64(..) >> (64 - dtype.bits())),
    });
    tensor(dtype, shape, elements)
}

pub fn tensor(dtype: DType, shape: &[usize], elements: impl Iterator<Item = Scalar>) -> Tensor {
    let bytes = elements.flat_map(|element| {
        let bytes = element.bits().to_le_bytes();
        bytes.into_iter().take(dtype.bytes_for(1))
    });
    Tensor::from_bytes(dtype, shape, &Vec::from_iter(bytes)).unwrap()
}

pub struct Check {
    pub module: Module,
    sizes: Vec<Sizes>,
    /// Inputs that are not random, by position.
    given: Vec<(usize, Tensor)>,
    options: Vec<VulkanOptions>,
    is_elementwise: bool,
}

/// A check of the module with this body.
pub fn module(body: &str) -> Check {
    let text = format!("module main {{ {body} }}");
    Check {
        module: text
            .parse()
            .unwrap_or_else(|error| panic!("{error}\n{text}")),
        sizes: vec![Sizes::default()],
        given: Vec::new(),
        options: vec![options()],
        is_elementwise: false,
    }
}

/// A check of one operator. An input is the type of a parameter, or a `literal`.
pub fn operator(operator: &str, inputs: &[&str]) -> Check {
    let mut body = String::new();
    for (position, input) in inputs.iter().enumerate() {
        body += &match input.starts_with("literal") {
            true => format!("%{position} = {input}\n"),
            false => format!("%{position} = parameter \"{position}\" : {input}\n"),
        };
    }
    let names = Vec::from_iter((0..inputs.len()).map(|position| format!("%{position}")));
    module(&format!(
        "{body} %y = {operator} {} return %y",
        names.join(", ")
    ))
}

impl Check {
    /// Compiles once, and runs with each of these values of the symbols.
    pub fn at<const N: usize>(mut self, sizes: &[[i64; N]]) -> Self {
        self.sizes = sizes.iter().map(|sizes| Sizes(sizes.to_vec())).collect();
        self
    }

    pub fn given(mut self, position: usize, input: Tensor) -> Self {
        self.given.push((position, input));
        self
    }

    pub fn with(mut self, options: impl IntoIterator<Item = VulkanOptions>) -> Self {
        self.options = options.into_iter().collect();
        self
    }

    /// Also under tilings that these sizes would not get: a few, or on a real GPU many.
    pub fn with_other_tilings(self) -> Self {
        let tilings: &[_] = match is_hardware() {
            true => &[0, 1, 2, 3, 4, 5, 7, 11, 17, 29, 47, 83, 131, 211, 499],
            false => &[0, 5],
        };
        self.with(tilings.iter().map(|&tiling_rank| VulkanOptions {
            tiling_rank,
            ..options()
        }))
    }

    /// Holds each float to its own size, and not to that of the largest.
    pub fn elementwise(mut self) -> Self {
        self.is_elementwise = true;
        self
    }

    pub fn inputs(&self, sizes: &Sizes) -> Vec<Tensor> {
        let parameters = self.module.parameter_types().zip(1..);
        let mut inputs = Vec::from_iter(
            parameters
                .map(|((_, ty), seed)| random(ty.dtype, &ty.shape.evaluate(sizes).unwrap(), seed)),
        );
        for (position, input) in &self.given {
            inputs[*position] = input.clone();
        }
        inputs
    }

    /// Returns the names of the kernels that ran, under each of the options.
    #[track_caller]
    pub fn run(self) -> Vec<String> {
        let cases = Vec::from_iter(self.sizes.iter().map(|sizes| {
            let inputs = self.inputs(sizes);
            let expected = tachylite_ref::run(&self.module, &inputs, sizes).unwrap();
            (
                sizes,
                Vec::from_iter(inputs.into_iter().map(Data::Host)),
                expected,
            )
        }));
        let mut kernels = Vec::new();
        for target in self.options.iter().filter_map(target) {
            let compiled = target.compile(&self.module, &self.sizes[0]).unwrap();
            for (sizes, inputs, expected) in &cases {
                let bound = compiled.bind(sizes).unwrap();
                let buffers = expected.iter().map(|output| poisoned(&target, output));
                let outputs = bound.run(inputs, &Vec::from_iter(buffers), None).unwrap();
                let on_host = vec![Destination::Host; expected.len()];
                for (copied, output) in bound
                    .run(inputs, &on_host, None)
                    .unwrap()
                    .iter()
                    .zip(&outputs)
                {
                    assert!(copied.contents().unwrap() == output.contents().unwrap());
                }
                let profile = bound.profile(inputs).unwrap();
                let names = Vec::from_iter(profile.into_iter().map(|kernel| kernel.name));
                for (position, (output, expected)) in outputs.iter().zip(expected).enumerate() {
                    if let Err(difference) = self.compare(&output.contents().unwrap(), expected) {
                        let lowered = compiled.module();
                        panic!("output {position}: {difference}\n{sizes:?} {names:#?}\n{lowered}");
                    }
                }
                kernels.extend(names);
            }
        }
        kernels
    }

    pub fn compare(&self, actual: &Tensor, expected: &Tensor) -> Result<(), String> {
        assert_eq!(
            (actual.dtype(), actual.shape()),
            (expected.dtype(), expected.shape())
        );
        let tolerance = match expected.dtype() {
            DType::F64 => 1e-12,
            DType::F32 => 1e-5,
            DType::F16 => 2e-3,
            DType::BF16 => 1.6e-2,
            _ => 0.0,
        };
        let sizes = Scalar::elements_of(expected).map(|element| element.to_f64().abs());
        let largest = sizes.filter(|size| size.is_finite()).fold(0.0, f64::max);
        let agree = |(actual, expected): (Scalar, Scalar)| {
            let (value, wanted) = (actual.to_f64(), expected.to_f64());
            let scale = match self.is_elementwise {
                true => wanted.abs().max(0.01),
                false => largest,
            };
            let is_close = wanted.is_finite() && (value - wanted).abs() <= tolerance * scale;
            actual == expected
                || (expected.dtype().is_float()
                    && (is_close || (value.is_nan() && wanted.is_nan())))
        };
        let pairs = Scalar::elements_of(actual).zip(Scalar::elements_of(expected));
        match pairs.enumerate().find(|&(_, pair)| !agree(pair)) {
            None => Ok(()),
            Some((index, (actual, expected))) => {
                Err(format!("element {index} is {actual}, not {expected}"))
            }
        }
    }
}

/// A buffer in which an element that is never written shows.
fn poisoned(target: &VulkanTarget, like: &Tensor) -> Destination {
    let byte = if like.dtype() == DType::Bool { 1 } else { 0x7b };
    let bytes = vec![byte; like.as_bytes().len()];
    let tensor = Tensor::from_bytes(like.dtype(), like.shape(), &bytes).unwrap();
    Destination::Into(target.upload(&tensor).unwrap())
}
