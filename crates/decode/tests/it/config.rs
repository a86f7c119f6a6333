use indexmap::IndexMap;
use ropeway_decode::{StreamConfig, Streams};

fn parse(config: &str) -> Result<IndexMap<String, StreamConfig>, toml::de::Error> {
    toml::from_str(config)
}

#[test]
fn a_bad_setting_names_its_key_and_its_fault() {
    for (setting, message) in [
        ("format = 'frame'", "only `json`, not `frame`"),
        ("format = 'jsno'", "unknown format"),
        ("topic = '{a}/{a}'", "captured twice"),
        ("topic = 'a/{time}'", "no field can be called"),
        ("device = '{id'", "braces"),
        ("device = ''", "needs a name"),
        ("time = { field = 't', format = 'unix' }", "unix_ms"),
        ("time = { field = 't', format = '%H:%M' }", "cannot read a date"),
        ("time = { field = 't', zone = 'Mars/Olympus' }", "unknown zone"),
        ("keep = '0s'", "keep nothing"),
        ("collection = '../{a}'", "letters, digits"),
        ("collection = '{a}{b}'", "after {a}"),
        ("split = ''", "whole payload"),
        ("pairs = { list = 'l', value = 'v', pattern = '{device}' }", "{field}"),
        ("fields = [{ name = 'a' }, { name = 'b', from = 'a' }]", "listed twice"),
        ("fields = [{ name = 'time', from = 'a' }]", "another name"),
        ("omit = ['a']\nonly = ['a']", "also listed"),
        ("omit = ['a.b']\nflatten = false", "keeps whole"),
    ] {
        let error = Streams::compile(&parse(&format!("[s]\n{setting}")).unwrap(), &[]).unwrap_err();
        assert_eq!((error.stream.as_str(), error.key), ("s", setting.split(' ').next().unwrap()));
        assert!(error.message.contains(message), "{error}");
    }
}

#[test]
fn a_stream_name_must_be_safe_as_a_file_name() {
    for config in ["['a/b']", "['']", "['a.b']", "['$a']", "[a]\n[A]", &format!("[{}]", "a".repeat(121))] {
        assert_eq!(Streams::compile(&parse(config).unwrap(), &[]).unwrap_err().key, "", "{config}");
    }
}

#[test]
fn unknown_keys_and_bad_filters_are_refused_with_their_place() {
    for (setting, place) in [
        ("topik = 'a'", "topik"),
        ("time = { field = 't', fromat = 'unix_s' }", "fromat"),
        ("topic = 'a/#/b'", "'a/#/b'"),
        ("topic = 'a+'", "'a+'"),
        ("topic = '{a}{b}'", "'{a}{b}'"),
        ("topic = ''", "''"),
    ] {
        let config = format!("[s]\n{setting}");
        assert_eq!(&config[parse(&config).unwrap_err().span().unwrap()], place);
    }
}
