//! The names of Whisper's languages, as OpenAI's API gives them.

const NAMES: &str = "\
    af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, \
    bg bulgarian, bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, \
    da danish, de german, el greek, en english, es spanish, et estonian, eu basque, fa persian, \
    fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa, haw hawaiian, \
    he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, \
    id indonesian, is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, \
    km khmer, kn kannada, ko korean, la latin, lb luxembourgish, ln lingala, lo lao, \
    lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam, mn mongolian, \
    mr marathi, ms malay, mt maltese, my myanmar, ne nepali, nl dutch, nn nynorsk, no norwegian, \
    oc occitan, pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian, \
    sa sanskrit, sd sindhi, si sinhala, sk slovak, sl slovenian, sn shona, so somali, \
    sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, \
    tg tajik, th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, \
    uz uzbek, vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese";

fn codes_and_names() -> impl Iterator<Item = (&'static str, &'static str)> {
    NAMES.split(", ").filter_map(|pair| pair.split_once(' '))
}

/// The English name, in lower case, of the language with this code, or else the code itself.
pub fn language_name(code: &str) -> &str {
    codes_and_names().find(|(known, _)| *known == code).map_or(code, |(_, name)| name)
}

/// The code that `typed` stands for. It may be a name, or have a region as `pt-BR` does.
pub(super) fn language_code(typed: &str) -> String {
    let typed = typed.trim().to_lowercase();
    let named = codes_and_names().find(|(_, name)| *name == typed).map(|(code, _)| code);
    let code = named.unwrap_or_else(|| typed.split(['-', '_']).next().unwrap_or_default());
    // These are the codes of ISO 639-1 that Whisper spells otherwise.
    match code {
        "jv" => "jw",
        "nb" => "no",
        code => code,
    }
    .into()
}

/// Whether the language is written without spaces between its words.
pub(super) fn is_unspaced(code: &str) -> bool {
    matches!(code, "zh" | "ja" | "th" | "lo" | "my" | "yue")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_language_is_found_however_it_is_typed() {
        let typed = ["de", "German", " DE ", "de-AT", "de_CH", "Haitian Creole", "nb-NO", "xx"];
        assert_eq!(typed.map(language_code), ["de", "de", "de", "de", "de", "ht", "no", "xx"]);
        assert_eq!(["ht", "zh", "xx"].map(language_name), ["haitian creole", "chinese", "xx"]);
    }
}
