//! Quantised weights and tables from a file give the right values, and stay compressed on every
//! target.

use fastrand::Rng;
use tachylite::compare::Tolerance;
use tachylite::{Model, Session, Tensor};
use tachylite_tests::onnx_file::{FLOAT, INT64, Message, graph, model, node, tensor};
use tachylite_tests::{assert_gives, only, oracle, targets, values};

const UINT8: i64 = 2;
const INT8: i64 = 3;
const INT4: i64 = 22;

/// The last block of a row is partial.
const ROWS: usize = 112;
const DEPTH: usize = 160;
const BLOCK: usize = 64;
const BLOCKS: usize = DEPTH.div_ceil(BLOCK);

/// A random `[ROWS, DEPTH]` matrix that is quantised along its rows.
struct Matrix {
    bits: usize,
    codes: Vec<Vec<i32>>,
    zero_points: Vec<Vec<i32>>,
    scales: Vec<f32>,
}

impl Matrix {
    fn new(bits: usize, is_signed: bool) -> Self {
        let mut random = Rng::with_seed(0);
        let lowest = -(i32::from(is_signed) << (bits - 1));
        let mut rows = |length| {
            let mut code = || lowest + random.i32(0..1 << bits);
            Vec::from_iter((0..ROWS).map(|_| Vec::from_iter((0..length).map(|_| code()))))
        };
        Self {
            bits,
            codes: rows(DEPTH),
            zero_points: rows(BLOCKS),
            scales: Vec::from_iter((0..ROWS * BLOCKS).map(|_| 0.5_f32.powi(random.i32(0..4)))),
        }
    }

    fn row(&self, row: usize) -> impl Iterator<Item = f32> {
        self.codes[row].iter().enumerate().map(move |(at, code)| {
            let centred = code - self.zero_points[row][at / BLOCK];
            centred as f32 * self.scales[row * BLOCKS + at / BLOCK]
        })
    }

    fn bytes(&self, integers: &[i32]) -> Vec<u8> {
        let field = |integer: &i32| integer & ((1 << self.bits) - 1);
        let byte = |group: &[i32]| {
            (group.iter().rev()).fold(0, |byte, integer| byte << self.bits | field(integer)) as u8
        };
        integers.chunks(8 / self.bits).map(byte).collect()
    }

    /// Rows that are each padded to `length` integers, and then to whole bytes.
    fn padded(&self, rows: &[Vec<i32>], length: usize) -> Message {
        let bytes = |row: &Vec<i32>| self.bytes(&[&row[..], &vec![0; length - row.len()]].concat());
        let bytes = Vec::from_iter(rows.iter().flat_map(bytes));
        tensor(UINT8, &[ROWS as i64, (bytes.len() / ROWS) as i64], bytes)
    }

    /// A graph with the constants `codes`, `scales` and `zeros` as Microsoft's operators take them.
    fn as_bytes_in(&self, graph: Message, length: usize) -> Message {
        (self.scales_in(graph))
            .constant("codes", self.padded(&self.codes, length))
            .constant("zeros", self.padded(&self.zero_points, BLOCKS))
    }

    /// The same as `DequantizeLinear` takes them.
    fn as_elements_in(&self, graph: Message, element: i64) -> Message {
        let typed = |rows: &[Vec<i32>]| {
            let shape = [ROWS as i64, rows[0].len() as i64];
            tensor(element, &shape, self.bytes(&rows.concat()))
        };
        (self.scales_in(graph))
            .constant("codes", typed(&self.codes))
            .constant("zeros", typed(&self.zero_points))
    }

    fn scales_in(&self, graph: Message) -> Message {
        let bytes = Vec::from_iter(self.scales.iter().flat_map(|scale| scale.to_le_bytes()));
        graph.constant(
            "scales",
            tensor(FLOAT, &[ROWS as i64, BLOCKS as i64], bytes),
        )
    }

    /// Checks a graph that multiplies `x` by the transposed matrix.
    #[track_caller]
    fn check_matmul(&self, graph: Message) {
        let x = Vec::from_iter((0..DEPTH).map(|at| (at % 7) as f32 - 3.0));
        let dot = |row| self.row(row).zip(&x).map(|(w, x)| w * x).sum::<f32>();
        let wanted = Tensor::new([1, ROWS], Vec::from_iter((0..ROWS).map(dot))).unwrap();
        let graph = graph.input("x", FLOAT, &[1, DEPTH as i64]);
        let inputs = [Tensor::new([1, DEPTH], x).unwrap()];
        for session in check(graph, &inputs, wanted) {
            let kernel = &session.profile(&values(&inputs)).unwrap()[0].name;
            assert!(
                kernel.contains(&format!("{}-bit", self.bits.max(4))),
                "{kernel}"
            );
        }
    }

    /// Checks a graph that gathers the rows `at`.
    #[track_caller]
    fn check_gather(&self, graph: Message) {
        let rows = [5, ROWS - 1, 0].into_iter().flat_map(|row| self.row(row));
        let wanted = Tensor::new([3, DEPTH], Vec::from_iter(rows)).unwrap();
        let inputs = [Tensor::vector([5_i64, -1, 0])];
        for session in check(graph.input("at", INT64, &[3]), &inputs, wanted) {
            let plan = session.prepare(&values(&inputs)).unwrap()[0].to_string();
            let table = format!("u8[{ROWS}, {}]", DEPTH * self.bits / 8);
            assert!(plan.contains(&table), "{plan}");
            assert!(!plan.contains(&format!("f32[{ROWS}, {DEPTH}]")), "{plan}");
        }
    }
}

/// Checks the oracle and every target, and gives the targets' sessions.
#[track_caller]
fn check(graph: Message, inputs: &[Tensor], wanted: Tensor) -> Vec<Session> {
    let model = Model::from_bytes(model(graph, 21)).unwrap();
    let options = [oracle()]
        .into_iter()
        .chain(targets().into_iter().map(|target| only(&target)));
    let mut sessions =
        Vec::from_iter(options.map(|options| Session::new(&model, &options).unwrap()));
    // The CPU's 4-bit GEMV rounds its input. One wrong code would be off by an eighth or more.
    let tolerance = Tolerance::new(0.0, 1e-3);
    for session in &sessions {
        assert_gives(session, inputs, std::slice::from_ref(&wanted), tolerance);
    }
    sessions.split_off(1)
}

fn dequantize() -> Message {
    let node = node("DequantizeLinear", "codes,scales,zeros", "w");
    node.int("axis", 1).int("block_size", BLOCK as i64)
}

#[test]
fn matmul_n_bits() {
    for bits in [2, 4, 8] {
        let matmul = node("com.microsoft.MatMulNBits", "x,codes,scales,zeros", "y");
        let matmul = (matmul.int("K", DEPTH as i64).int("N", ROWS as i64))
            .int("bits", bits as i64)
            .int("block_size", BLOCK as i64);
        let matrix = Matrix::new(bits, false);
        matrix.check_matmul(matrix.as_bytes_in(graph([matmul], "y"), BLOCKS * BLOCK));
    }
}

#[test]
fn dequantize_linear_before_a_matmul() {
    for (bits, element) in [(4, INT4), (8, INT8)] {
        let nodes = [
            dequantize(),
            node("Transpose", "w", "t"),
            node("MatMul", "x,t", "y"),
        ];
        let matrix = Matrix::new(bits, true);
        matrix.check_matmul(matrix.as_elements_in(graph(nodes, "y"), element));
    }
}

#[test]
fn dequantize_linear_before_a_gather() {
    let nodes = [dequantize(), node("Gather", "w,at", "y")];
    let matrix = Matrix::new(4, true);
    matrix.check_gather(matrix.as_elements_in(graph(nodes, "y"), INT4));
}

#[test]
fn gather_block_quantized() {
    let gather = |bits: usize| {
        let gather = node(
            "com.microsoft.GatherBlockQuantized",
            "codes,at,scales,zeros",
            "y",
        );
        graph(
            [gather
                .int("bits", bits as i64)
                .int("block_size", BLOCK as i64)],
            "y",
        )
    };
    for bits in [4, 8] {
        let matrix = Matrix::new(bits, false);
        matrix.check_gather(matrix.as_bytes_in(gather(bits), DEPTH));
    }
    let matrix = Matrix::new(4, true);
    matrix.check_gather(matrix.as_elements_in(gather(4), INT4));
}
