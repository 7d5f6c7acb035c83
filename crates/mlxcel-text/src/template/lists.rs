//! Lists that a template changes in place, as Kimi's does. minijinja's lists are immutable.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, ErrorKind, State, Value, functions};

use super::strings::invalid;

/// Jinja's `namespace`, in which a list that starts empty has `append` and `pop`.
pub(super) fn namespace(defaults: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let Some(mut defaults) = defaults.map(ValueOrKwargs::into_value) else {
        return functions::namespace(None);
    };
    if defaults.kind() == ValueKind::Map
        && let Some(pairs) = defaults.as_object().and_then(|object| object.try_iter_pairs())
    {
        defaults = Value::from_pairs(pairs.map(|(name, value)| {
            let is_empty_list = value.kind() == ValueKind::Seq && value.len() == Some(0);
            (name, if is_empty_list { Value::from_object(List::default()) } else { value })
        }));
    }
    let arguments = [defaults];
    let (defaults,) = from_args(&arguments)?;
    functions::namespace(defaults)
}

#[derive(Debug, Default)]
struct List(Mutex<VecDeque<Value>>);

impl List {
    fn items(&self) -> MutexGuard<'_, VecDeque<Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let place = key.as_usize()?;
        self.items().get(place).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items().len())
    }

    fn call_method(
        self: &Arc<Self>,
        _state: &mut State<'_, '_>,
        method: &str,
        arguments: &[Value],
    ) -> Result<Value, Error> {
        match method {
            "append" => {
                let (item,): (Value,) = from_args(arguments)?;
                // A list that held itself could never be printed or freed.
                if item.as_object().is_some() {
                    return Err(invalid("only texts and numbers can be appended to a list"));
                }
                self.items().push_back(item);
                Ok(Value::from(()))
            }
            "pop" => {
                let (place,): (Option<i64>,) = from_args(arguments)?;
                let mut items = self.items();
                let place = place.unwrap_or(-1);
                let place = if place < 0 { place + items.len() as i64 } else { place };
                let item = usize::try_from(place).ok().and_then(|place| items.remove(place));
                item.ok_or_else(|| invalid("pop index out of range"))
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}
