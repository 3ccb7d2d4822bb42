//! What comparing values does not show of searches and shared buffers: their plans, and their errors.
//! The models are those of the peer tests.

use tachylite::{ErrorKind, Model, Options, Session, Target, Tensor, Value};
use tachylite_tests::{backend, only, prepared};

/// A peer test's model with the inputs of its first data set.
struct Peer {
    session: Session,
    inputs: Vec<Value>,
}

impl Peer {
    fn open(name: &str, options: &Options) -> Option<Self> {
        let folder = prepared("TACHYLITE_NODE_TESTS", name)?.join(format!("peer_{name}"));
        let model = Model::load(folder.join("model.onnx")).unwrap();
        let inputs = backend::read(&folder.join("test_data_set_0"), "input", model.inputs());
        Some(Self {
            session: Session::new(&model, options).unwrap(),
            inputs: inputs.unwrap(),
        })
    }

    fn run_with(&self, changes: &[(&str, Tensor)]) -> tachylite::Result<tachylite::Outputs> {
        let mut inputs = self.inputs.clone();
        for (name, tensor) in changes {
            let mut ports = self.session.model().inputs().iter();
            inputs[ports.position(|port| port.name() == *name).unwrap()] = tensor.clone().into();
        }
        self.session.run_ordered(&inputs)
    }

    #[track_caller]
    fn assert_refuses(&self, name: &str, tensor: Tensor, message: &str) {
        let error = self.run_with(&[(name, tensor)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert!(error.to_string().contains(message), "{error}");
        self.run_with(&[]).unwrap();
    }
}

fn on_cpu(name: &str) -> Option<Peer> {
    Peer::open(name, &only(&Target::cpu().threads(1)))
}

fn one(value: i32) -> Tensor {
    Tensor::vector([value])
}

#[test]
fn steps_share_their_plans_on_cpu() {
    // T5 has one more, for the step whose past has a length of 1.
    for (name, plans) in [("beamsearch_gpt", 3), ("beamsearch_t5_whole_sequences", 4)] {
        let Some(peer) = on_cpu(name) else { return };
        for (length, penalty) in [(12, 1.0_f32), (38, 0.5)] {
            let changes = [
                ("max_length", one(length)),
                ("min_length", one(length)),
                ("length_penalty", Tensor::vector([penalty])),
            ];
            peer.run_with(&changes).unwrap();
            assert_eq!(peer.session.statistics().plans_compiled, plans, "{name}");
        }
    }
}

#[test]
fn a_search_refuses_bad_settings_on_cpu() {
    let Some(peer) = on_cpu("beamsearch_gpt_with_rules") else {
        return;
    };
    let filled = |shape: &[usize], value: i32| {
        Tensor::new(shape, vec![value; shape.iter().product()]).unwrap()
    };
    for (name, tensor, message) in [
        (
            "max_length",
            one(4),
            "max_length is 4, which leaves no room after a prompt of 4",
        ),
        (
            "num_beams",
            one(0),
            "the num_beams 0 is outside the range [1, 128]",
        ),
        (
            "num_return_sequences",
            one(4),
            "the num_return_sequences 4 is outside the range [1, 3]",
        ),
        (
            "repetition_penalty",
            Tensor::vector([-2.0_f32]),
            "repetition_penalty",
        ),
        (
            "prefix_vocab_mask",
            filled(&[2, 20], 1),
            "prefix_vocab_mask is i32[2, 20], not [3, 20]",
        ),
        (
            "attention_mask",
            filled(&[3, 5], 1),
            "attention_mask is i32[3, 5], not [3, 4]",
        ),
        (
            "input_ids",
            filled(&[3, 4], 20),
            "the index 20 is outside the range [-20, 19]",
        ),
        (
            "input_ids",
            filled(&[3, 0], 1),
            "the input i32[3, 0] is empty",
        ),
    ] {
        peer.assert_refuses(name, tensor, message);
    }
}

#[test]
fn a_shared_buffer_refuses_bad_lengths_and_beams_on_cpu() {
    let Some(peer) = on_cpu("decodermaskedselfattention_shared_buffer") else {
        return;
    };
    let beams = |positions: usize, beam: i32| {
        Tensor::new([2, 2, positions], vec![beam; 4 * positions]).unwrap()
    };
    for (name, tensor, message) in [
        (
            "x6",
            one(9),
            "the past_sequence_length 9 is outside the range [0, 7]",
        ),
        (
            "x6",
            one(-1),
            "the past_sequence_length -1 is outside the range [0, 7]",
        ),
        (
            "x7",
            one(4),
            "cache_indirection i32[2, 2, 8] does not have 4 beams",
        ),
        ("x8", beams(8, 2), "the beam 2 is outside the range [0, 1]"),
        ("x8", beams(4, 0), "does not fit 5 past positions"),
    ] {
        peer.assert_refuses(name, tensor, message);
    }
}
