#pragma once

#include <string>

#include "deepnorm/constants.hpp"
#include "formats/json_field.hpp"

namespace deepnorm {

/// "post", "pre", or a list of sites.
NormSites read_norm_sites(const JsonField& field);
/// From the input to the sum, as a scheme file lists them.
std::vector<std::string> site_names(const NormSites& sites);
/// A stack's sublayers from the input up: their sites and multipliers.
Json runs_json(const StackConstants& constants);
/// A scheme in the form of a scheme file, without the parts that are at their defaults.
Json scheme_json(const Scheme& scheme);
/// `default_name` serves if the document has no "name".
Scheme read_scheme(const JsonField& document, const std::string& default_name);
/// A built-in scheme by name, or else a scheme file by path.
Scheme load_scheme(const std::string& name_or_path);

}  // namespace deepnorm
