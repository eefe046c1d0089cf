# Needs the keys first: kubectl create secret generic headrace --from-file tenants.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: headrace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: headrace
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45 # more than the pause before stopping plus --shutdown-timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: headrace
          image: registry.example/headrace:local # your own build of deploy/Dockerfile
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --shutdown-timeout=30
            - --access-log=json
          ports:
            - name: http
              containerPort: 8000
          # The threads and the KV cache are sized from these limits.
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              cpu: "2"
              memory: 4Gi
          # /live answers while a model downloads or loads, so no probe needs to guess how long that takes.
          livenessProbe:
            httpGet:
              path: /live
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # SIGTERM closes the port, so the Service must first stop sending requests here.
          lifecycle:
            preStop:
              sleep:
                seconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tenants
              mountPath: /etc/headrace
              readOnly: true
            - name: models
              mountPath: /var/cache/headrace
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tenants
          secret:
            secretName: headrace
            defaultMode: 0440
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: headrace
  labels:
    app.kubernetes.io/name: headrace
spec:
  selector:
    app.kubernetes.io/name: headrace
  ports:
    - name: http
      port: 8000
      targetPort: http
