//! The chat templates' filter `tojson`, which writes what Python's `json.dumps` does.
//!
//! Jinja's own filter escapes for HTML, and so would give a model other tokens than it was trained on.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

/// A template can build a value that holds itself.
const DEEPEST: usize = 64;

struct Writer<'a> {
    /// Pays for the work.
    charge: &'a dyn Fn(usize) -> Result<(), Error>,
    indent: Option<usize>,
    /// What follows an item, and what follows a key.
    separators: [String; 2],
    sorts_keys: bool,
    is_ascii: bool,
    text: String,
}

pub(super) fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned);
    let separators: Option<Vec<String>> = options.get("separators")?;
    let mut writer = Writer {
        charge: &|bytes| state.consume_fuel(1 + bytes as u64 / 64),
        indent,
        separators: (separators.map_or(Ok(usual), TryInto::try_into))
            .map_err(|_| invalid("tojson takes two separators"))?,
        sorts_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
        is_ascii: options.get::<Option<bool>>("ensure_ascii")? == Some(true),
        text: String::new(),
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text)
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

impl Writer<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let (open, close) = match value.kind() {
            _ if depth > DEEPEST => return Err(invalid("the value is nested too deeply")),
            ValueKind::Map => ("{", "}"),
            ValueKind::Seq | ValueKind::Iterable => ("[", "]"),
            _ => return self.scalar(value),
        };
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.sorts_keys {
            items = Box::new(std::collections::BTreeSet::from_iter(items).into_iter());
        }
        self.write(open)?;
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.write(&self.separators[0].clone())?;
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.scalar(&item.to_string().into())?;
                self.write(&self.separators[1].clone())?;
            }
            self.value(
                &if is_map { value.get_item(&item)? } else { item },
                depth + 1,
            )?;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.write(close)
    }

    fn scalar(&mut self, value: &Value) -> Result<(), Error> {
        let json = serde_json::to_string(value).map_err(invalid)?;
        if !self.is_ascii {
            return self.write(&json);
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        self.write(&String::from_iter(json.encode_utf16().map(escape)))
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent else {
            return Ok(());
        };
        self.write("\n")?;
        (0..indent.saturating_mul(depth)).try_for_each(|_| self.write(" "))
    }

    fn write(&mut self, text: &str) -> Result<(), Error> {
        (self.charge)(text.len())?;
        self.text += text;
        Ok(())
    }
}
