//! Operators on strings. They run while importing, so a plan serves only the strings it has seen.

use std::collections::HashSet;

use regex_lite::Regex;
use tachylite_frontend::Value;
use tachylite_ir::{
    DType, Reduction, Result, Scalar, Shape, Tensor, TensorMut, bail, ensure, error,
};

use crate::import::{Item, Node};

/// The most elements of a result.
const MAX_RESULT: usize = 1 << 24;

/// Unicode changes case alike in every language but these.
const LANGUAGES_WITH_OWN_CASES: [&str; 3] = ["az", "lt", "tr"];

pub fn to_strings(node: Node) -> Result<Item> {
    let numbers = node.contents_of(0)?;
    let text = |number: Scalar| match number.to_f64() {
        f64::INFINITY => "INF".to_owned(),
        f64::NEG_INFINITY => "-INF".to_owned(),
        _ if number.dtype() == DType::Bool => number.to_i64().to_string(),
        _ => number.to_string().trim_end_matches(".0").to_owned(),
    };
    Ok(node.literal(Tensor::from_strings(
        numbers.shape(),
        Scalar::elements_of(&numbers).map(text),
    )?))
}

/// The numbers that strings spell, in the widest type of the kind of `dtype`.
pub fn parse(node: Node, dtype: DType) -> Result<Value> {
    let strings = node.contents_of(0)?;
    let wide = if dtype.is_integer() {
        DType::I64
    } else {
        DType::F64
    };
    let mut numbers = TensorMut::zeroed(wide, strings.shape())?;
    for (bytes, text) in numbers
        .as_bytes_mut()
        .chunks_mut(8)
        .zip(strings.to_strings()?)
    {
        let number = match (text.trim().parse::<i128>(), text.trim().parse()) {
            (Ok(whole), _) if wide == DType::I64 => Scalar::from_i64(wide, whole as i64),
            (_, Ok(real)) => Scalar::from_f64(wide, real),
            _ => bail!(InvalidInput, "{text:?} is not a number"),
        };
        bytes.copy_from_slice(&number.bits().to_le_bytes());
    }
    Ok(node.tracer.constant(numbers.freeze()))
}

/// For each string, how many come before it in order.
pub fn ranks(node: Node) -> Result<Value> {
    let strings = node.contents_of(0)?;
    let texts = strings.to_strings()?;
    let mut sorted = texts.clone();
    sorted.sort_unstable();
    let rank = |text| sorted.partition_point(|other| other < text) as i64;
    let ranks = Tensor::new(strings.shape(), Vec::from_iter(texts.iter().map(rank)))?;
    Ok(node.tracer.constant(ranks))
}

pub fn concat(node: Node) -> Result<Item> {
    let [left, right] = [node.contents_of(0)?, node.contents_of(1)?];
    // Broadcasting the positions says which strings meet.
    let [first, second] = [&left, &right].map(|strings| {
        let shape = Shape::new(strings.shape().iter().copied());
        node.tracer.iota(DType::I64, strings.len()).reshape(&shape)
    });
    let pairs = (first * right.len() as i64 + second).contents()?;
    let (left, right) = (left.to_strings()?, right.to_strings()?);
    let join = |&pair: &i64| {
        [
            left[pair as usize / right.len()],
            right[pair as usize % right.len()],
        ]
        .concat()
    };
    Ok(node.literal(Tensor::from_strings(
        pairs.shape(),
        pairs.as_slice()?.iter().map(join),
    )?))
}

pub fn split(node: Node) -> Result<Vec<Item>> {
    let strings = node.contents_of(0)?;
    let delimiter = node.optional_text("delimiter").unwrap_or_default();
    let most = usize::try_from(node.int("maxsplit", -1)).map_or(usize::MAX, |splits| splits + 1);
    let rows: Vec<Vec<_>> = (strings.to_strings()?.into_iter())
        .map(|text| match delimiter {
            "" => words(text, most),
            _ => text.splitn(most, delimiter).collect(),
        })
        .collect();
    let width = rows.iter().map(Vec::len).max().unwrap_or(0);
    ensure!(
        width * rows.len() <= MAX_RESULT,
        Unsupported,
        "the result is too large"
    );
    let padded = rows
        .iter()
        .flat_map(|row| (0..width).map(|place| row.get(place).unwrap_or(&"")));
    let counts: Vec<_> = rows.iter().map(|row| row.len() as i64).collect();
    Ok(vec![
        node.literal(Tensor::from_strings(
            [strings.shape(), &[width]].concat(),
            padded,
        )?),
        node.literal(Tensor::new(strings.shape(), counts)?),
    ])
}

/// At most `most` words, the last of which is all the rest.
fn words(text: &str, most: usize) -> Vec<&str> {
    let (mut words, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let parts = rest
            .split_once(char::is_whitespace)
            .filter(|_| words.len() + 1 < most);
        let (word, after) = parts.unwrap_or((rest, ""));
        words.push(word);
        rest = after.trim_start();
    }
    words
}

pub fn normalize(node: Node) -> Result<Item> {
    let strings = node.contents_of(0)?;
    ensure!(
        matches!(strings.shape(), [_] | [1, _]),
        InvalidInput,
        "takes one row of strings, not the shape {:?}",
        strings.shape()
    );
    let locale = node.optional_text("locale").unwrap_or_default();
    let language = locale.split(['_', '-', '.']).next().unwrap_or_default();
    ensure!(
        !LANGUAGES_WITH_OWN_CASES.contains(&&*language.to_lowercase()),
        Unsupported,
        "the locale {locale:?} is not supported"
    );
    let caseless = |text: &str| match node.flag("is_case_sensitive", false) {
        true => text.to_owned(),
        false => text.to_lowercase(),
    };
    let stopwords = node.texts("stopwords").unwrap_or_default();
    let stopwords: HashSet<_> = stopwords.iter().map(|word| caseless(word)).collect();
    let change: fn(&str) -> String =
        match node.choice("case_change_action", &["NONE", "LOWER", "UPPER"])? {
            "LOWER" => str::to_lowercase,
            "UPPER" => str::to_uppercase,
            _ => str::to_owned,
        };
    let kept = strings
        .to_strings()?
        .into_iter()
        .filter(|text| !stopwords.contains(&caseless(text)));
    let mut kept: Vec<_> = kept.map(change).collect();
    kept.resize(kept.len().max(1), String::new());
    let shape = [&strings.shape()[..strings.shape().len() - 1], &[kept.len()]].concat();
    Ok(node.literal(Tensor::from_strings(shape, kept)?))
}

pub fn full_match(node: Node) -> Result<Item> {
    let pattern = node.required("pattern", Node::optional_text)?;
    let whole = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
    let whole = whole.map_err(|cause| error!(Unsupported, "the pattern {pattern:?}: {cause}"))?;
    let strings = node.contents_of(0)?;
    let matches: Vec<_> = strings
        .to_strings()?
        .iter()
        .map(|text| whole.is_match(text))
        .collect();
    Ok(node.literal(Tensor::new(strings.shape(), matches)?))
}

/// Counts n-grams by comparing every one of the pool with every place, which needs no plan for
/// each text.
pub fn tf_idf(node: Node) -> Result<Value> {
    let (tracer, x) = (node.tracer, node.seeing_codes().input(0));
    let pool = match node.texts("pool_strings") {
        Some(strings) => node.literal(Tensor::from_strings([strings.len()], strings)?),
        None => node.literal(Tensor::vector(node.required("pool_int64s", Node::ints)?)),
    };
    let pool = node.seeing_codes().tensor(&pool).cast(x.dtype());
    let last = x.axis(-1)?;
    let starts = node.required("ngram_counts", Node::ints)?;
    let places = node.required("ngram_indexes", Node::ints)?;
    let lengths =
        node.positive("min_gram_length", None)?..=node.positive("max_gram_length", None)?;
    let skips = node.required("max_skip_count", Node::optional_int)?;

    let mut counts = Vec::new();
    for (length, &start) in (1..).zip(starts) {
        let end = starts.get(length).map_or(pool.count(), |&end| end.into());
        let grams = pool
            .slice(0, start, &end - start)
            .reshape(&[(end - start).div_floor(length), length.into()]);
        let mut count = tracer.zeros(DType::F32, &[x.dims(..last), vec![grams.dim(0)]].concat());
        let distances = 1..=if length == 1 {
            1
        } else {
            skips.saturating_add(1)
        };
        for distance in distances
            .filter(|_| lengths.contains(&length))
            .take_while(|_| grams.dim(0) != 0)
        {
            let places = x.dim(last) - distance.saturating_mul(length as i64 - 1);
            if !tracer.less(0, &places) {
                break;
            }
            let agrees = |word: usize| {
                let words = x.slice(last, distance * word as i64, &places);
                words.unsqueeze(last + 1).equal(grams.at(1, word))
            };
            count = count
                + (1..length)
                    .map(agrees)
                    .fold(agrees(0), |all, next| all & next)
                    .cast(DType::F32)
                    .sum(last);
            tracer.check()?;
        }
        counts.push(count);
    }
    let width = places
        .iter()
        .max()
        .map_or(0, |place| place.saturating_add(1));
    let zeros = tracer.zeros(DType::F32, &[vec![width.into()], x.dims(..last)].concat());
    let places = tracer.constant(Tensor::vector(places));
    let counts = tracer.concat(&counts, last);
    let counts = zeros
        .scatter(places, counts.move_axis(last, 0), Some(Reduction::Sum))
        .move_axis(0, last);
    let weights = node.floats("weights").filter(|weights| !weights.is_empty());
    let weights = weights.map_or_else(
        || tracer.number(DType::F32, 1.0),
        |weights| tracer.constant(Tensor::vector(weights)),
    );
    Ok(match node.choice("mode", &["TF", "IDF", "TFIDF"])? {
        "TF" => counts,
        "IDF" => counts.min(1.0) * weights,
        _ => counts * weights,
    })
}
