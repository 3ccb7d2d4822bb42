//! Which files are taken for a model and for its external data.

use std::fs;

use anyhow::Result;
use tachylite::{ErrorKind, Model};
use tachylite_tests::onnx_file::{FLOAT, graph, model, node};

#[test]
fn other_formats_are_named_with_what_to_do() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.onnx");
    let tar = [&[b'm'; 10][..], &[0; 247], b"ustar"].concat();
    let files: [(&[u8], &str, &str); 17] = [
        (b"\x14\0\0\0ORTM\0\0", "ORT format", "made from"),
        (b"\x1c\0\0\0TFL3\0\0", "TensorFlow Lite", "tf2onnx"),
        (b"\x1f\x8b\x08\x08\0", "gzip", "gunzip"),
        (b"\x28\xb5\x2f\xfd\0", "Zstandard", "unzstd"),
        (&tar, "tar archive", "unpack"),
        (b"GGUF\x03\0\0\0", "GGUF", "optimum-cli"),
        (b"\x08\x01\0\0\0\0\0\0{\"w\":", "safetensors", "export"),
        (b"\x80\x02\0\0\0\0\0\0{\"w\":", "safetensors", "export"),
        (b"PK\x03\x04\0\0net/data.pkl", "PyTorch", "torch.onnx"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c", "PyTorch", "torch.onnx"),
        (b"\x80\x04\x95\0\0\0", "pickle", "skl2onnx"),
        (b"\x89HDF\r\n\x1a\n", "Keras", "tf2onnx"),
        (b"# net\nir_version: 10\n", "text format", "textproto"),
        (b"<\n  ir_version: 10\n>\n", "textual syntax", "onnxtxt"),
        (b"{\"ir_version\": \"10\"}", "ONNX as JSON", "onnx.save"),
        (b"{\"hidden_size\": 768}", "JSON text", "configuration"),
        (b"Entry not found", "text", "server's error"),
    ];
    for (contents, kind, remedy) in files {
        fs::write(&path, contents)?;
        for refusal in [Model::load(&path), Model::from_bytes(contents)] {
            let error = refusal.unwrap_err();
            let message = error.to_string();
            assert!(
                message.contains(kind) && message.contains(remedy),
                "{message}"
            );
            assert_eq!(error.kind(), ErrorKind::InvalidModel);
        }
    }
    Ok(())
}

#[test]
fn a_model_is_not_refused_for_its_name_or_its_first_bytes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.ort");
    let negating = graph([node("Neg", "x", "y")], "y").input("x", FLOAT, &[1]);
    let negating = Vec::from(model(negating, 17));
    // A version, and the name of a producer.
    let mut starts = vec![b"\x08\x07\x12\x04ORTM".to_vec()];
    // Descriptions that put each byte of the model in turn at the end of the part that is looked at first.
    for length in 4093 - negating.len()..=4093 {
        let key = [0x32, length as u8 | 0x80, (length >> 7) as u8];
        starts.push([&key[..], &vec![b' '; length]].concat());
    }
    for start in starts {
        fs::write(&path, [&start[..], &negating].concat())?;
        Model::load(&path)?;
    }
    Ok(())
}

#[test]
#[cfg(unix)]
fn external_data_may_be_among_the_blobs_of_the_hubs_cache_and_nowhere_else() -> Result<()> {
    use tachylite_tests::onnx_file::external;

    let root = tempfile::tempdir()?;
    let at = |name: &str| {
        let path = root
            .path()
            .join(name.replace("REPO", "hub/models--maker--net"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    };
    let link = |name: &str, target: &str| {
        let _ = fs::remove_file(at(name));
        std::os::unix::fs::symlink(at(target), at(name)).unwrap();
    };
    let negating = graph([node("Neg", "x", "y")], "y").constant("x", external(&[2], "data", 0));
    let negating = model(negating, 17);
    let [model, data] = ["model", "data"].map(|name| format!("REPO/snapshots/c0/onnx/{name}"));
    let marker = at("hub/blobs/.huggingface-shared-blobs");
    fs::write(&marker, "1\n")?;
    let lay_out = |model_place: &str, data_place: &str| {
        fs::write(at(model_place), &negating).unwrap();
        fs::write(at(data_place), [0; 8]).unwrap();
        for (name, place) in [(&model, model_place), (&data, data_place)] {
            match place.starts_with("REPO/blobs") {
                true => link(name, place),
                false => {
                    let blob = name.replace("snapshots/c0/onnx", "blobs");
                    link(&blob, place);
                    link(name, &blob);
                }
            }
        }
    };
    let assert_refused = || {
        let error = Model::load(at(&model)).unwrap_err().to_string();
        assert!(error.contains("a link to a file outside"), "{error}");
    };

    link("project/model", &model);
    link("project/data", &data);
    for model_place in ["REPO/blobs/e1", "hub/blobs/aa/aa01"] {
        for data_place in ["token", "hub/token", "hub/models--a--b/blobs/e3"] {
            lay_out(model_place, data_place);
            assert_refused();
        }
        for data_place in ["REPO/blobs/e2", "hub/blobs/bb/bb02"] {
            lay_out(model_place, data_place);
            Model::load(at(&model))?;
            Model::load(at("project/model"))?;
        }
    }

    // A folder is no store without its marker, nor is a link to one.
    fs::remove_file(&marker)?;
    assert_refused();
    fs::write(&marker, "1\n")?;
    fs::rename(at("hub/blobs"), at("elsewhere"))?;
    link("hub/blobs", "elsewhere");
    assert_refused();
    Ok(())
}

/// onnxruntime's blocked layout, whose block size its files leave to the processor.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_saved_model_keeps_the_block_size_that_its_weights_were_read_with() -> Result<()> {
    use tachylite::{Session, Tensor};
    use tachylite_tests::onnx_file::{FLOAT, graph, model, node, tensor};

    let weights = Tensor::vector(Vec::from_iter((0..256).map(|number| number as f32)));
    let graph = graph([node("com.microsoft.nchwc.Conv", "x,w", "y")], "y")
        .input("x", FLOAT, &[-1, 16, 1, 1])
        .constant("w", tensor(FLOAT, &[16, 16, 1, 1], weights.as_bytes()));
    let session = Session::new(Model::from_bytes(model(graph, 18))?, &crate::cpu())?;
    let mut file = crate::saved(&session)?;
    // The last output's weight for the first input, in blocks of 16 and of 8.
    let last = |file| -> Result<f32> {
        let first = Vec::from_iter((0..16).map(|channel| f32::from(channel == 0)));
        let outputs = crate::open(file)?.run([("x", Tensor::new([1, 16, 1, 1], first)?)])?;
        Ok(outputs[0].as_slice::<f32>()?[15])
    };
    if is_x86_feature_detected!("avx512f") {
        assert_eq!(last(file.clone())?, 15.0);
        file = crate::forge(file, b"\"nchwc_block\":16", b"\"nchwc_block\": 8");
    }
    assert_eq!(last(file)?, 135.0);
    Ok(())
}
