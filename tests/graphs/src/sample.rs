//! Running every Nth of many tests.

/// Every Nth position, starting from one that `TACHYLITE_SAMPLE` chooses.
///
/// xtask derives that variable from the commit, so that in time every test is run.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    stride: usize,
    offset: usize,
}

impl Sample {
    /// Every position.
    pub const ALL: Self = Self {
        stride: 1,
        offset: 0,
    };

    /// The sample whose stride is in this variable, or else is `default`.
    pub fn from_variable(name: &str, default: usize) -> Self {
        let number = |name| {
            let text = std::env::var(name).ok()?;
            let number = text.parse::<usize>();
            Some(number.unwrap_or_else(|_| panic!("{name} is {text:?}, not a number")))
        };
        let stride = number(name).unwrap_or(default).max(1);
        let offset = number("TACHYLITE_SAMPLE").unwrap_or(0) % stride;
        Self { stride, offset }
    }

    /// Whether the test at this position is run.
    pub fn contains(self, position: usize) -> bool {
        position % self.stride == self.offset
    }

    /// Whether it leaves nothing out.
    pub fn is_all(self) -> bool {
        self.stride == 1
    }
}
