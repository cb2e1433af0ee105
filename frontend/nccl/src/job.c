#include "job.h"

#include <stdlib.h>
#include <string.h>

// One communicator's jobs, and the thread that runs them.
typedef struct worker {
  ncclComm_t comm;
  job* jobs;
  bool awaited;
  pthread_t thread;
  ncclResult_t result;
  shoal_error diagnosis;
  struct worker* next;
} worker;

static void count_job(ncclComm_t comm, int change, bool derives) {
  lock(&comm->lock);
  if (derives) comm->being_derived = change > 0;
  comm->jobs += change;
  pthread_cond_broadcast(&comm->changed);
  unlock(&comm->lock);
}

// The child goes first: a program that sees the parent at rest uses the child at once.
static void count(const job* j, int change) {
  if (j->child && j->child != j->comm) count_job(j->child, change, true);
  if (j->kind != FREEING) count_job(j->comm, change, false);
}

static void conclude(job* j, ncclResult_t result, bool awaited) {
  if (result != ncclSuccess && j->child) stick(j->child, result, thread_error());
  if (result != ncclSuccess && !awaited) stick(j->comm, result, thread_error());
  count(j, -1);
  free(j);
}

static void end_scope(shoal_scope scope) {
  shoal_error ended_before;
  core->scope_end(scope, &ended_before);
}

void cancel_jobs(ncclComm_t comm) {
  comm->aborted = true;
  end_scope(comm->scope);
}

// The scope is stored before the flags are read, so an abort sees the one or has raised the other.
static ncclResult_t run_cancellably(job* j) {
  TRY(CORE(scope_new, &j->wait.scope));
  j->comm->scope = j->wait.scope;
  if (j->child) j->child->scope = j->wait.scope;
  bool aborted = j->comm->aborted || (j->child && j->child->aborted);
  ncclResult_t result = aborted ? fail(ncclRemoteError, "the communicator was aborted; make a new one") : j->run(j);
  end_scope(j->wait.scope);
  return result;
}

static void* work(void* argument) {
  worker* w = argument;
  while (w->jobs) {
    job* j = w->jobs;
    w->jobs = j->next;
    ncclResult_t result = j->kind == FREEING ? j->run(j) : run_cancellably(j);
    if (result != ncclSuccess && w->result == ncclSuccess) {
      w->result = result;
      strcpy(w->diagnosis.message, thread_error());
    }
    conclude(j, result, w->awaited);
  }
  if (!w->awaited) free(w);
  return NULL;
}

static ncclResult_t assign(worker** workers, job* j) {
  while (*workers && (*workers)->comm != j->comm) workers = &(*workers)->next;
  if (!*workers) *workers = calloc(1, sizeof **workers);
  worker* w = *workers;
  if (!w) return out_of_memory();
  w->comm = j->comm;
  w->awaited |= j->comm->options.blocking || j->kind == FREEING;
  job** last = &w->jobs;
  while (*last) last = &(*last)->next;
  *last = j;
  j->next = NULL;
  return ncclSuccess;
}

// Returns ncclInProgress if the worker now owns itself.
static ncclResult_t start(worker* w) {
  bool awaited = w->awaited;
  pthread_t thread;
  int error = start_thread(&thread, work, w);
  if (error) {
    ncclResult_t result = fail(ncclSystemError, "cannot start a thread: %s", strerror(error));
    for (job *j = w->jobs, *next; j; j = next) {
      next = j->next;
      conclude(j, result, awaited);
    }
    free(w);
    return result;
  }
  if (!awaited) {
    pthread_detach(thread);
    return ncclInProgress;
  }
  w->thread = thread;
  return ncclSuccess;
}

static ncclResult_t worse(ncclResult_t first, ncclResult_t second) {
  return second != ncclSuccess && (first == ncclSuccess || first == ncclInProgress) ? second : first;
}

ncclResult_t launch_jobs(job* first) {
  ncclResult_t outcome = ncclSuccess;
  worker *workers = NULL, *awaited = NULL;
  for (job *j = first, *next; j; j = next) {
    next = j->next;
    count(j, 1);
    ncclResult_t result = assign(&workers, j);
    if (result != ncclSuccess) conclude(j, result, true);
    outcome = worse(outcome, result);
  }
  for (worker *w = workers, *next; w; w = next) {
    next = w->next;
    ncclResult_t result = start(w);
    if (result == ncclSuccess) {
      w->next = awaited;
      awaited = w;
    }
    outcome = worse(outcome, result);
  }
  // A rank that could not go on is only a remote error to the others, so its own says more.
  shoal_error diagnosis;
  ncclResult_t failure = ncclSuccess;
  for (worker *w = awaited, *next; w; w = next) {
    pthread_join(w->thread, NULL);
    if (w->result != ncclSuccess && (failure == ncclSuccess || w->result != ncclRemoteError)) {
      failure = w->result;
      diagnosis = w->diagnosis;
    }
    next = w->next;
    free(w);
  }
  return failure == ncclSuccess ? outcome : recall(failure, diagnosis.message);
}

void drop_jobs(job* first, ncclResult_t reason) {
  job *kept = NULL, **last = &kept;
  for (job *j = first, *next; j; j = next) {
    next = j->next;
    if (j->kind == ORDINARY) {
      if (j->child) stick(j->child, reason, thread_error());
      free(j);
    } else {
      j->next = NULL;
      *last = j;
      last = &j->next;
    }
  }
  launch_jobs(kept);
}
