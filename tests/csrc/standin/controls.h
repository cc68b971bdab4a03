// What the stand-in offers a test beyond the driver's API.
#pragma once

// These two are null on a real driver, where the plugin's harness also runs.
#pragma weak standin_calls
#pragma weak standin_live

extern "C" {
// Makes the driver call `calls_ahead` from now (0 is the next) return `result` and do nothing. -1 cancels that.
void standin_fail(long calls_ahead, int result);
// The name of the call that was made to fail, or "".
const char* standin_failed_call();
// How often a function has been called; "" counts them all.
long standin_calls(const char* name);
// Allocations, handles and retained contexts that have not been released.
long standin_live();
// Whether this thread is inside the driver.
bool standin_inside();
}
