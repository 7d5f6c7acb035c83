//! Jinja's filters for numbers, lists and mappings, where minijinja's differ or are missing.

use minijinja::value::{Kwargs, Rest, Tuple, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value, filters};

use super::printing::{as_text, pprint};
use super::strings::{invalid, is_space};

/// A filter's arguments after its value. The last may hold the keyword arguments.
pub(super) type Arguments = Rest<ValueOrKwargs>;

pub(super) fn register(environment: &mut Environment) {
    for name in ["length", "count"] {
        environment.add_filter(name, |value: &Value| {
            if value.is_undefined() { Ok(0) } else { filters::length(value) }
        });
    }
    for name in ["d", "default"] {
        environment.add_filter(name, |value: Value, arguments: Arguments| {
            let [default, is_for_false] = bind(arguments, ["default_value", "boolean"])?;
            let is_missing = value.is_undefined() || is_on(&is_for_false) && !value.is_true();
            Ok::<_, Error>(if is_missing { default.unwrap_or("".into()) } else { value })
        });
    }
    // minijinja takes these filters' arguments only by keyword, and Jinja by position too.
    let by_attribute = ["case_sensitive", "attribute"];
    add_with_keywords(environment, "min", Value::from_function(filters::min), by_attribute);
    add_with_keywords(environment, "max", Value::from_function(filters::max), by_attribute);
    add_with_keywords(environment, "unique", Value::from_function(filters::unique), by_attribute);
    let sort = Value::from_function(filters::sort);
    add_with_keywords(environment, "sort", sort, ["reverse", "case_sensitive", "attribute"]);
    let dictsort = Value::from_function(filters::dictsort);
    add_with_keywords(environment, "dictsort", dictsort, ["case_sensitive", "by", "reverse"]);

    environment.add_filter("filesizeformat", |bytes: f64, arguments: Arguments| {
        let [is_binary] = bind(arguments, ["binary"])?;
        Ok::<_, Error>(minijinja_contrib::filters::filesizeformat(bytes, Some(is_on(&is_binary))))
    });
    environment.add_filter("items", items);
    environment.add_filter("join", join);
    environment.add_filter("pprint", pprint);
    environment.add_filter("round", round);
    // Jinja's conversions give zero, not an error, for what is no number.
    environment.add_filter(
        "int",
        |state: &State, value: &Value, default: Option<Value>, base, options| {
            filters::int(state, &numeral(value), default, base, options).unwrap_or(0.into())
        },
    );
    environment.add_filter(
        "float",
        |state: &State, value: &Value, default: Option<Value>, options| {
            filters::float(state, &numeral(value), default, options).unwrap_or(0.0.into())
        },
    );
}

/// The argument for each of `names`, whether it was passed by position or by keyword.
pub(super) fn bind<const N: usize>(
    arguments: Arguments,
    names: [&'static str; N],
) -> Result<[Option<Value>; N], Error> {
    let arguments = arguments.into_values();
    let (placed, named): (&[Value], Kwargs) = from_args(&arguments)?;
    if placed.len() > N {
        return Err(minijinja::ErrorKind::TooManyArguments.into());
    }
    let bound = std::array::from_fn(|place| {
        placed
            .get(place)
            .cloned()
            .or_else(|| named.has(names[place]).then(|| named.get(names[place]).ok())?)
    });
    named.assert_all_used()?;
    Ok(bound)
}

pub(super) fn is_on(flag: &Option<Value>) -> bool {
    flag.as_ref().is_some_and(Value::is_true)
}

fn add_with_keywords<const N: usize>(
    environment: &mut Environment,
    name: &'static str,
    filter: Value,
    keywords: [&'static str; N],
) {
    environment.add_filter(name, move |state: &mut State, value: Value, arguments: Arguments| {
        let bound = keywords.into_iter().zip(bind(arguments, keywords)?);
        let named = Kwargs::from_iter(bound.filter_map(|(keyword, value)| Some((keyword, value?))));
        filter.call(state, &[value, named.into()])
    });
}

fn items(mapping: &Value) -> Result<Value, Error> {
    if mapping.is_undefined() {
        return Ok(Vec::<Value>::new().into());
    }
    let as_tuple = |pair: Value| Ok(Value::from(Tuple::new(pair.try_iter()?.collect())));
    filters::items(mapping)?.try_iter()?.map(as_tuple).collect()
}

fn join(state: &mut State, value: &Value, arguments: Arguments) -> Result<Value, Error> {
    let [joiner, attribute] = bind(arguments, ["d", "attribute"])?;
    let items = match attribute.filter(|attribute| !attribute.is_none()) {
        Some(attribute) => state.apply_filter(
            "map",
            &[value.clone(), Kwargs::from_iter([("attribute", attribute)]).into()],
        )?,
        None => value.clone(),
    };
    let texts = items.try_iter()?.map(|item| as_text(&item)).collect();
    Value::from_function(filters::join).call(state, &[texts, as_text(&joiner.unwrap_or_default())])
}

/// Rewrites a numeric string for minijinja. Python allows white space around a number, and an
/// underscore between two digits.
fn numeral(value: &Value) -> Value {
    let Some(text) = value.as_str().map(|text| text.trim_matches(is_space)) else {
        return value.clone();
    };
    let is_digit = |character: char| character.is_ascii_hexdigit();
    let is_grouped =
        |(at, _)| text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit);
    if text.match_indices('_').all(is_grouped) { text.replace('_', "").into() } else { text.into() }
}

/// Python rounds a half to the even neighbour, and by the float's exact value.
fn round(
    value: Value,
    digits: Option<i32>,
    method: Option<&str>,
    options: Kwargs,
) -> Result<Value, Error> {
    let digits = digits.or(options.get("precision")?).unwrap_or(0);
    let method = method.or(options.get("method")?).unwrap_or("common");
    options.assert_all_used()?;
    if value.is_integer() && digits >= 0 && method == "common" {
        return Ok(value);
    }
    let value = f64::try_from(value)?;
    let scale = 10_f64.powi(digits);
    Ok(Value::from(match (method, u8::try_from(digits).map(usize::from)) {
        ("floor", _) => (value * scale).floor() / scale,
        // Adding zero turns -0.0 into 0.0, as Python's integer does.
        ("ceil", _) => (value * scale).ceil() / scale + 0.0,
        ("common", Ok(digits)) => format!("{value:.digits$}").parse().unwrap_or(value),
        ("common", Err(_)) => (value * scale).round_ties_even() / scale,
        _ => return Err(invalid("the method of round must be common, ceil or floor")),
    }))
}
