//! Parses a call that is one JSON object, with the tool's name and its arguments among the members.

use super::literal::{LiteralReader, whole_value};
use crate::formats::JSON;
use crate::reply::scanner::{Halt, Scan, Scanner};

#[derive(Clone, Debug, Default)]
pub(super) struct MemberReader {
    next: Next,
    /// The JSON of the key or the value that is being read, unless that is the arguments.
    current: String,
    pub name: Option<String>,
    pub has_value: bool,
    /// Whether the arguments have closed. The call counts only once the outer object closes too.
    pub has_all_arguments: bool,
    /// The keys of the members other than the name, the arguments, an id and a type.
    pub other_keys: Vec<String>,
}

#[derive(Clone, Debug, Default)]
enum Next {
    #[default]
    Open,
    Key(LiteralReader),
    Colon(Member),
    BeforeValue(Member),
    Value(Member, LiteralReader),
    Arguments(LiteralReader),
    CommaOrClose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Member {
    Name,
    Arguments,
    Other,
}

impl MemberReader {
    /// Appends the arguments to `json` as far as the text goes. Succeeds once the object is whole.
    pub fn read(&mut self, scanner: &mut Scanner, json: &mut String) -> Scan<()> {
        let reader = || LiteralReader::of_value(&JSON);
        loop {
            self.next = match &mut self.next {
                Next::Open => {
                    scanner.expect("{")?;
                    Next::Key(reader())
                }
                Next::Key(reader) => {
                    reader.read(scanner, &mut self.current)?;
                    Next::Colon(match self.take_string()?.as_str() {
                        "name" | "tool_name" if self.name.is_none() => Member::Name,
                        "arguments" | "parameters" | "args" if json.is_empty() => Member::Arguments,
                        // Two calls have run together.
                        "name" | "tool_name" | "arguments" | "parameters" => {
                            return Err(Halt::Mismatch);
                        }
                        "id" | "tool_call_id" | "type" => Member::Other,
                        key => {
                            self.other_keys.push(key.into());
                            Member::Other
                        }
                    })
                }
                Next::Colon(member) => {
                    scanner.expect(":")?;
                    Next::BeforeValue(*member)
                }
                Next::BeforeValue(member) => {
                    scanner.skip_space();
                    match (*member, scanner.peek()?) {
                        (Member::Arguments, '{') => Next::Arguments(reader()),
                        (member, _) => Next::Value(member, reader()),
                    }
                }
                Next::Value(member, reader) => {
                    reader.read(scanner, &mut self.current)?;
                    match *member {
                        Member::Name => self.name = Some(self.take_string()?),
                        // Some models write the arguments in a string, as OpenAI's API does.
                        Member::Arguments => {
                            let object = whole_value(&self.take_string()?, &JSON);
                            *json = object
                                .filter(|json| json.starts_with('{'))
                                .ok_or(Halt::Mismatch)?;
                        }
                        Member::Other => self.current.clear(),
                    }
                    Next::CommaOrClose
                }
                Next::Arguments(reader) => {
                    let outcome = reader.read(scanner, json);
                    self.has_value = reader.has_inner_value;
                    outcome?;
                    self.has_all_arguments = true;
                    Next::CommaOrClose
                }
                Next::CommaOrClose if scanner.accept(",")? => Next::Key(reader()),
                Next::CommaOrClose => {
                    scanner.expect("}")?;
                    if json.is_empty() {
                        // The unknown members were probably meant as the arguments, so the call is
                        // broken, not empty.
                        if !self.other_keys.is_empty() {
                            return Err(Halt::Mismatch);
                        }
                        *json += "{}";
                    }
                    return Ok(());
                }
            };
        }
    }

    fn take_string(&mut self) -> Scan<String> {
        serde_json::from_str(&std::mem::take(&mut self.current)).map_err(|_| Halt::Mismatch)
    }
}
