#pragma once

#include "headrace/data/field.h"

namespace headrace {

/// Throws ConfigError on a setting that cannot work, whatever the data.
void validate(const Field& field);

}  // namespace headrace
