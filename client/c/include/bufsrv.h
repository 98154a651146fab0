// The C interface of bufsrv. It is C99, and any C++ compiler takes it too. Build with:
//
//   cc app.c $(bufsrv config --cflags --libs)
//
// These rules hold for every function:
//
// Errors    A function that can fail returns a bufsrv_status, and bufsrv_last_error() has the
//           message. After a failure its result is NULL or zero. A NULL handle is an error too.
// Handles   Each handle that you are given is yours, until you pass it to its _free function. No
//           other function frees a handle, and freeing NULL is harmless. Handles may be freed in
//           any order.
// Threads   Several threads may pass one handle at once to functions that take it as `const`. Any
//           other function needs the handle to itself.
// Fork      A child may use its parent's clients, stubs and host arrays. Writers, readers, and the
//           acknowledging of frames stay the parent's, and so does a GPU that the parent has used.
// Endings   Only bufsrv_writer_close() ends a stream well, and only bufsrv_acknowledge() finishes a
//           queue's frame. Both fail if it is too late, as when the client has been closed or the
//           daemon has died. An error path needs nothing but the _free functions.
// Options   An options pointer may be NULL, and a field that is zero has its default.
// Timeouts  A timeout is in seconds. 0 polls, and BUFSRV_FOREVER has no limit.
// Streams   A `stream` is the cudaStream_t whose work the call must follow. NULL follows all the
//           GPU work that the process has queued. For the default stream, pass cudaStreamLegacy.
// Text      A dtype is a name such as "uint8" or "bfloat16". A device is "cpu", "cuda" or "cuda:N".
//           Metadata is a list of key, value, key, value and so on, with NULL after the last value.
//
// Later releases only add to this interface, so a program runs with any later library.
#ifndef BUFSRV_H_
#define BUFSRV_H_

#include <dlpack/dlpack.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define BUFSRV_FOREVER HUGE_VAL

// ---- Errors and the version ----

typedef enum {
  BUFSRV_OK = 0,
  BUFSRV_ERROR = 1,              // any other, as when a reader has failed 20 times on one frame
  BUFSRV_NOT_FOUND = 2,          // no such name or key; a deleted channel
  BUFSRV_INVALID_ARGUMENT = 3,   // a bad shape, dtype or name; a closed handle; past a limit
  BUFSRV_OUT_OF_MEMORY = 4,      // the daemon has no room
  BUFSRV_TIMEOUT = 5,            // a wait ran out
  BUFSRV_UNAVAILABLE = 6,        // no daemon, or it died; no such GPU
  BUFSRV_PERMISSION_DENIED = 7,  // the daemon refuses this user
  BUFSRV_END_OF_STREAM = 8,      // a channel's last writer has closed
  BUFSRV_WRITER_LOST = 9,        // one of its writers has died, or was freed without a close
  BUFSRV_REMOTE_ERROR = 10       // a served function has failed
} bufsrv_status;

// Returns the library's version, such as "0.2.0".
const char* bufsrv_version(void);

// Returns the message of this thread's last failure, or "". It is valid until the next failure.
const char* bufsrv_last_error(void);

// ---- Clients ----

typedef struct bufsrv_client bufsrv_client;

// Connects to the daemon whose folder is `address`. NULL means $BUFSRV_ADDRESS, else the default
// folder, where it starts a daemon if none runs. If the daemon dies, the next call connects again.
bufsrv_status bufsrv_connect(const char* address, bufsrv_client** client);

// Ends other threads' waits and bufsrv_serve(), and makes later calls fail. Writers and readers
// that are still open are lost. Arrays stay valid.
void bufsrv_client_close(const bufsrv_client* client);

void bufsrv_client_free(bufsrv_client* client);

// ---- Arrays and bundles ----

// One array, or a bundle of arrays with keys. It is in the caller's own memory, or is a buffer of
// the daemon's, or a frame or a loan in a channel's slot. It keeps the daemon's memory alive.
typedef struct bufsrv_array bufsrv_array;

// Describes the caller's own memory, on the host or a GPU, without a copy. The memory must outlive
// the handle; `tensor` itself need not. To transpose or slice an array, wrap it with other strides.
bufsrv_status bufsrv_wrap(const DLTensor* tensor, bufsrv_array** array);

// Groups `count` arrays into a bundle, without a copy, to be put, sent or passed to a call.
bufsrv_status bufsrv_wrap_bundle(const char* const* keys, bufsrv_array* const* arrays, size_t count,
                                 bufsrv_array** bundle);

// Gives an array's pointer, device, dtype, shape and strides. Strides are in elements, and
// byte_offset is 0. All of it is valid until the handle is freed. A bundle is refused.
bufsrv_status bufsrv_tensor(const bufsrv_array* array, DLTensor* tensor);

// The same as a tensor to hand to a framework. It keeps the memory until its deleter is called.
bufsrv_status bufsrv_to_dlpack(const bufsrv_array* array, DLManagedTensor** tensor);

// Whether a write to the memory would be a fault.
bool bufsrv_array_readonly(const bufsrv_array* array);

// Returns the version that the array was got or published as, or 0.
uint64_t bufsrv_array_version(const bufsrv_array* array);

// Returns the value of a key of the metadata, or NULL. It is valid until the handle is freed or its
// version changes.
const char* bufsrv_array_metadata(const bufsrv_array* array, const char* key);

// Returns the key of a bundle's array number `index`. NULL past the last, and for a single array.
const char* bufsrv_bundle_key(const bufsrv_array* bundle, size_t index);

// Gives a view of one of a bundle's arrays, which keeps the whole bundle's memory.
bufsrv_status bufsrv_bundle_get(const bufsrv_array* bundle, const char* key, bufsrv_array** array);

// Drops the handle's share of the memory, and never waits. The memory is reused only after the GPU
// work queued by now has ended. A queue's frame that was not acknowledged returns to the queue, and
// a loan that was not published is discarded.
void bufsrv_array_free(bufsrv_array* array);

// The same, but only the work on `stream` is followed. A program that captures CUDA graphs needs
// it.
void bufsrv_array_free_on(bufsrv_array* array, void* stream);

// ---- Buffers ----

// An array to allocate or to borrow. One field with no key gives a single array, and otherwise the
// fields give a bundle.
typedef struct {
  const char* key;
  const char* dtype;
  int ndim;
  const int64_t* shape;
} bufsrv_field;

typedef struct {
  const char* device;  // by default the source's GPU, else the current GPU, else "cpu"
  double timeout;      // how long to wait for memory
  bool durable;        // outlives a crash of the daemon while it has a name
  bool readonly;       // is mapped without write access, once it is published
  bool evictable;      // may move to host memory while nobody holds it; needs `readonly`
} bufsrv_buffer_options;

// Allocates a buffer in C order, with no name and undefined values.
bufsrv_status bufsrv_empty(const bufsrv_client* client, const bufsrv_field* fields, size_t count,
                           const bufsrv_buffer_options* options, bufsrv_array** buffer);

// Waits for the work on `stream`, and then makes the buffer the newest version of `name`. The name
// keeps the memory after this process exits. `metadata` may be NULL.
bufsrv_status bufsrv_publish(bufsrv_array* buffer, const char* name, const char* const* metadata,
                             void* stream);

typedef struct {
  bufsrv_buffer_options buffer;
  const char* dtype;  // by default the source's; of a bundle, only the float arrays are cast
  const char* const* metadata;
  void* stream;
} bufsrv_put_options;

// Copies an array or a bundle into a new buffer, and publishes that unless `name` is NULL. `buffer`
// may be NULL if there is a name.
bufsrv_status bufsrv_put(const bufsrv_client* client, const bufsrv_array* array, const char* name,
                         const bufsrv_put_options* options, bufsrv_array** buffer);

// Maps the newest version of `name`, without a copy. It waits up to `timeout` for a version above
// `newer_than`, which is 0 for any. With a timeout of 0, a missing name is BUFSRV_NOT_FOUND.
bufsrv_status bufsrv_get(const bufsrv_client* client, const char* name, uint64_t newer_than,
                         double timeout, bufsrv_array** buffer);

// Removes a name or a channel. Its holders keep their memory.
bufsrv_status bufsrv_delete(const bufsrv_client* client, const char* name);

// ---- Followers ----
//
// A follower's addresses never change, while the version behind them does. No thread may use its
// arrays during a refresh, a sleep or a wake. After a failure of those, nothing has changed.

// As bufsrv_get(), but gives a follower. The name must be read-only.
bufsrv_status bufsrv_follow(const bufsrv_client* client, const char* name, double timeout,
                            bufsrv_array** follower);

// Waits up to `timeout` for a newer version, and puts it behind the same addresses. `changed`,
// unless NULL, says whether there was one. A version with other keys, shapes or dtypes is refused.
bufsrv_status bufsrv_refresh(bufsrv_array* follower, double timeout, bool* changed);

// Releases the memory, and keeps the addresses. Touching them before bufsrv_wake() is a fault.
bufsrv_status bufsrv_sleep(bufsrv_array* follower);

// Puts the newest version behind the addresses, waiting up to `timeout` for room on the GPU.
bufsrv_status bufsrv_wake(bufsrv_array* follower, double timeout);

// ---- Channels: writing ----

typedef struct bufsrv_writer bufsrv_writer;

// Who gets a frame: every reader; one reader; or whoever asks while it is the newest.
enum { BUFSRV_BROADCAST, BUFSRV_QUEUE, BUFSRV_LATEST };
// What a new writer does about frames that an ended process has left unread. It never refuses
// those of a latest channel, nor those of a queue whose writers all closed: such jobs are still to
// do.
enum { BUFSRV_REFUSE_LEFTOVERS, BUFSRV_DISCARD_LEFTOVERS, BUFSRV_KEEP_LEFTOVERS };

typedef struct {
  int mode;
  int slots;           // how many frames the writer has room for: 8 by default, and up to 1,024
  const char* device;  // by default the current GPU, else "cpu"
  int leftovers;
} bufsrv_writer_options;

// Attaches a writer to the channel `name`, and makes the channel if need be. A frame's arrays may
// have `slot_bytes` in all.
bufsrv_status bufsrv_writer_open(const bufsrv_client* client, const char* name, int64_t slot_bytes,
                                 const bufsrv_writer_options* options, bufsrv_writer** writer);

// Waits until at least `count` readers are attached.
bufsrv_status bufsrv_wait_readers(const bufsrv_writer* writer, int count, double timeout);

typedef struct {
  const char* const* metadata;  // up to 4 KiB
  void* stream;                 // the work that writes the source, or that fills the loan
} bufsrv_send_options;

// Waits up to `timeout` for a free slot, copies an array or a bundle into it, and sends the frame.
// The source may then be changed. But with a stream and a source on the channel's GPU, the copy is
// only queued, so only later work on that stream may change the source at once.
bufsrv_status bufsrv_send(const bufsrv_writer* writer, const bufsrv_array* array, double timeout,
                          const bufsrv_send_options* options);

// Waits up to `timeout` for a free slot, and lends it, so that a frame can be written in place.
bufsrv_status bufsrv_loan(const bufsrv_writer* writer, const bufsrv_field* fields, size_t count,
                          double timeout, const bufsrv_send_options* options, bufsrv_array** loan);

// Sends the loan's frame, which readers get once its GPU work has ended. Never waits. The memory is
// then no longer yours to touch.
bufsrv_status bufsrv_loan_publish(bufsrv_array* loan);

// Ends the stream well: readers get BUFSRV_END_OF_STREAM once the last writer has closed. It waits
// for the GPU work of the frames that were sent.
bufsrv_status bufsrv_writer_close(const bufsrv_writer* writer);

// If the writer was not closed, readers get BUFSRV_WRITER_LOST.
void bufsrv_writer_free(bufsrv_writer* writer);

// ---- Channels: reading ----

typedef struct bufsrv_reader bufsrv_reader;

// Attaches a reader, waiting up to `timeout` for a writer to make the channel. With `writers` above
// 0, the stream does not end before that many writers have closed or been lost.
bufsrv_status bufsrv_reader_open(const bufsrv_client* client, const char* name, int writers,
                                 double timeout, bufsrv_reader** reader);

// Gives the next frame, whose data is finished. Its slot is reused once it is freed, and the work
// on `stream` has ended.
//
// A reader reports each BUFSRV_END_OF_STREAM or BUFSRV_WRITER_LOST once, and a further call waits
// for other writers' frames. So give each worker thread a reader of its own.
bufsrv_status bufsrv_recv(const bufsrv_reader* reader, double timeout, void* stream,
                          bufsrv_array** frame);

// Says that the work on a frame is done, so that a queue gives it to nobody else. That takes effect
// when the frame's GPU work has ended. The memory is then no longer yours to touch.
bufsrv_status bufsrv_acknowledge(bufsrv_array* frame);

// Returns the frame's number among its writer's frames, from 0.
uint64_t bufsrv_frame_sequence(const bufsrv_array* frame);

// Returns 1, plus the times that a queue's frame has come back from a reader. 0 if it is no frame.
uint64_t bufsrv_frame_deliveries(const bufsrv_array* frame);

// Gives a descriptor for poll(), which is readable when bufsrv_recv() would not wait. Another
// reader of a queue may get there first, so receive with a timeout of 0. Never read or close it.
bufsrv_status bufsrv_reader_fd(const bufsrv_reader* reader, int* fd);

// Returns how many frames the reader has skipped: for a newer one, or because it came late.
uint64_t bufsrv_reader_dropped(const bufsrv_reader* reader);

// Detaches the reader, and ends other threads' waits. Frames that it has received stay valid.
bufsrv_status bufsrv_reader_close(const bufsrv_reader* reader);

void bufsrv_reader_free(bufsrv_reader* reader);

// ---- Calls ----

typedef struct bufsrv_stub bufsrv_stub;

// Makes a stub that calls `name`, which need not be served yet.
bufsrv_status bufsrv_stub_open(const bufsrv_client* client, const char* name, bufsrv_stub** stub);

// Calls the function with an array or a bundle. The reply is in C order, on the device of the
// request's first array, in memory that its handle owns. If a replica dies, the call goes to
// another, so the function may run more than once.
bufsrv_status bufsrv_call(const bufsrv_stub* stub, const bufsrv_array* request, double timeout,
                          bufsrv_array** reply);

void bufsrv_stub_free(bufsrv_stub* stub);

// A served function. It sets `*reply` and returns NULL, or returns a message for the caller, such
// as bufsrv_last_error(). The library frees both handles, so the function must not. It may change
// the request, and may reply with it. Memory that the reply wraps must stay as it is until the
// function is called again.
typedef const char* (*bufsrv_function)(void* context, bufsrv_array* request, bufsrv_array** reply);

typedef struct {
  // With this above 0, up to that many like requests are stacked along a new first axis, and the
  // reply's first axis is split. If a batch fails, its calls are tried singly.
  int max_batch;
  double max_wait;     // how long a batch that is not full waits for more calls
  const char* device;  // where the function gets its arrays; by default where the caller had them
} bufsrv_serve_options;

// Serves calls to `name` on this thread, until another calls bufsrv_client_close(). Any number of
// processes may serve a name.
bufsrv_status bufsrv_serve(const bufsrv_client* client, const char* name, bufsrv_function function,
                           void* context, const bufsrv_serve_options* options);

// ---- Copying and resizing ----
//
// Both run in this process, between any devices, and need no daemon. With a stream and all the
// arrays on one GPU, they only queue the work. Otherwise they return when it is done.

// No number, one for all elements, or one for each index of an axis.
typedef struct {
  const double* values;
  size_t count;
} bufsrv_numbers;

typedef struct {
  bufsrv_numbers scale;  // The value cast is `src * scale + offset`.
  bufsrv_numbers offset;
  const int* axis;  // the destination's axis that a list of several numbers runs along
  bool nearest;     // whether a float becomes the nearest integer; by default it is truncated
  void* stream;
} bufsrv_copy_options;

// Converts `src`, broadcast if need be, into `dst`.
bufsrv_status bufsrv_copy(const bufsrv_array* src, const bufsrv_array* dst,
                          const bufsrv_copy_options* options);

// An image is H x W x C or H x W, or with one more axis in front, a batch of them. In NV12 it is
// 3H/2 x W; or H x W, with a `chroma` of H/2 x W/2 x 2 or H/2 x W.
typedef struct {
  const bufsrv_array* pixels;
  const bufsrv_array* chroma;  // or NULL
} bufsrv_image;

// BGR swaps the first channel and the third, and NV12 gives RGB.
enum { BUFSRV_RGB, BUFSRV_BGR, BUFSRV_NV12 };
enum { BUFSRV_BILINEAR, BUFSRV_BICUBIC, BUFSRV_NEAREST };
// CONTAIN keeps the aspect ratio and pads with `fill`. COVER keeps it and crops the centre.
enum { BUFSRV_STRETCH, BUFSRV_CONTAIN, BUFSRV_COVER };

typedef struct {
  int format;
  int filter;
  int fit;
  bool no_antialias;
  bool bt601;            // NV12's matrix; by default BT.709
  bool full_range;       // NV12's range; by default limited
  bufsrv_numbers fill;   // in the source's units; each list runs along the channels
  bufsrv_numbers scale;  // The value stored is `value * scale + offset`.
  bufsrv_numbers offset;
  const bufsrv_array* boxes;    // K x 4 numbers, x0, y0, x1 and y1: the parts to take
  const bufsrv_array* sources;  // K integers: each box's image; by default box k's is image k
  void* stream;
} bufsrv_resize_options;

// Resizes each image, or each box, into `out`, which is N x C x H x W with any strides.
bufsrv_status bufsrv_resize(const bufsrv_image* images, size_t count, const bufsrv_array* out,
                            const bufsrv_resize_options* options);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif  // BUFSRV_H_
