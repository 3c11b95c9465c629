// Memory for large CPU outputs. malloc hands these back to the system, and the
// page faults of the next call then cost more than its kernel. So they get huge
// pages, and a few freed ones are kept for reuse.
#pragma once

#include <c10/core/Allocator.h>

namespace qdq::output_cache {

// Null if torch's own allocator should serve this size.
c10::DataPtr allocate(size_t bytes);

// The most bytes of freed buffers to keep.
size_t limit();
void set_limit(size_t bytes);

// The bytes that are kept now.
size_t size();
void empty();

} // namespace qdq::output_cache
