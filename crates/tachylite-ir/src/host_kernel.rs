//! Host kernels: Rust code that the session runs between regions, on tensors in host memory.
//!
//! They serve what tensor primitives would do badly or not at all: strings, hash tables, trees, and
//! users' own operators.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::{ErrorKind, Host, Result, Sizes, Tensor, TensorType, catch_panic, ensure};

/// What a [`host`](crate::op::host::HOST) instruction runs. Several threads may run it at once.
pub trait HostKernel: Send + Sync {
    /// The name in plans and profiles.
    fn name(&self) -> &str;

    /// Whether the results follow from the inputs alone. If not, calls are never folded, merged or
    /// hoisted out of a loop, but one whose results are unused is still dropped.
    fn is_pure(&self) -> bool {
        true
    }

    /// The results, in the types that the instruction states.
    fn run(&self, inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>>;
}

/// A pure kernel made of a function.
pub fn host_function(
    name: &'static str,
    run: impl Fn(&[Tensor], &HostContext<'_>) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Arc<dyn HostKernel> {
    struct Function<Run>(&'static str, Run);

    impl<Run> HostKernel for Function<Run>
    where
        Run: Fn(&[Tensor], &HostContext<'_>) -> Result<Vec<Tensor>> + Send + Sync,
    {
        fn name(&self) -> &str {
            self.0
        }

        fn run(&self, inputs: &[Tensor], context: &HostContext<'_>) -> Result<Vec<Tensor>> {
            self.1(inputs, context)
        }
    }

    Arc::new(Function(name, run))
}

/// A thread pool that host kernels may borrow.
pub trait Threads: Sync {
    /// The most threads that work at once, the caller among them.
    fn count(&self) -> usize;

    /// Calls `task` so many times, on the calling thread and on idle ones, and waits for all.
    fn repeat(&self, times: usize, task: &(dyn Fn() + Sync));
}

/// What a run lends to a [`HostKernel`].
pub struct HostContext<'a> {
    shapes: &'a [Vec<usize>],
    threads: Option<&'a dyn Threads>,
    check_cancellation: &'a (dyn Fn() -> Result<()> + Sync),
}

impl HostContext<'_> {
    /// The shape that the instruction states for a result, at the sizes of this run.
    pub fn shape(&self, result: usize) -> &[usize] {
        &self.shapes[result]
    }

    /// Fails if the run has been cancelled.
    pub fn check_cancellation(&self) -> Result<()> {
        (self.check_cancellation)()
    }

    /// The most threads that [`HostContext::for_each`] uses.
    pub fn threads(&self) -> usize {
        self.threads.map_or(1, Threads::count)
    }

    /// Works on the items in parallel. Stops at an error, or once the run is cancelled.
    pub fn for_each<Item>(
        &self,
        mut items: impl ExactSizeIterator<Item = Item> + Send,
        work: impl Fn(Item) -> Result<()> + Sync,
    ) -> Result<()> {
        let work = |item| self.check_cancellation().and_then(|()| work(item));
        let count = items.len();
        let Some(threads) = self.threads.filter(|pool| pool.count().min(count) > 1) else {
            return items.try_for_each(work);
        };
        let (items, failure) = (Mutex::new(items), OnceLock::new());
        threads.repeat(count, &|| {
            let item = items.lock().unwrap_or_else(PoisonError::into_inner).next();
            if let Some(Err(error)) = item.filter(|_| failure.get().is_none()).map(work) {
                _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl Host {
    /// Runs the kernel. A panic is an error, and so are results of other types than were stated:
    /// what follows trusts those with raw addresses.
    pub fn run(
        &self,
        inputs: &[Tensor],
        sizes: &Sizes,
        threads: Option<&dyn Threads>,
        check_cancellation: &(dyn Fn() -> Result<()> + Sync),
    ) -> Result<Vec<Tensor>> {
        let shapes = self.results.iter().map(|ty| ty.shape.evaluate(sizes));
        let context = HostContext {
            shapes: &shapes.collect::<Result<Vec<_>>>()?,
            threads,
            check_cancellation,
        };
        let results = catch_panic(ErrorKind::Internal, || self.kernel.run(inputs, &context))?;
        ensure!(
            results.len() == self.results.len(),
            InvalidModel,
            "the kernel gave {} results, not {}",
            results.len(),
            self.results.len()
        );
        for (position, (result, ty)) in results.iter().zip(&self.results).enumerate() {
            let shape = match self.is_unranked {
                true => result.shape(),
                false => context.shape(position),
            };
            ensure!(
                (result.dtype(), result.shape()) == (ty.dtype, shape),
                InvalidModel,
                "the kernel's result {position} is {}, not {}{shape:?}",
                TensorType::of(result),
                ty.dtype
            );
        }
        Ok(results)
    }
}
